// How a product is divided among the multiprocessors.
#pragma once

#include "ops/matmul/sm90/copies.h"
#include "ops/matmul/sm90/tiles.h"

namespace jaxkern::sm90 {

struct Plan {
  int tile;    // its index in `for_each_tile`
  int splits;  // split-K: equal parts of the sum, each a tile of its own
};

// In each split. Those past the end of the sum load zeros.
template <class T, class Tile>
int count_steps(const MatmulArgs& args, Plan plan) {
  return ceil_div(args.k * sizeof(T), kLineBytes * Tile::kLines * plan.splits);
}

// The plan that should finish first, among those whose partial sums fit the workspace.
Plan choose_plan(const MatmulArgs&, const CopiedProduct&, int multiprocessors);

}  // namespace jaxkern::sm90
