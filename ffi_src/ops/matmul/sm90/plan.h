// How a product is divided among the multiprocessors.
#pragma once

#include <array>
#include <optional>

#include "ops/matmul/sm90/copies.h"
#include "ops/matmul/sm90/tiles.h"

namespace jaxkern::sm90 {

struct Plan {
  int tile;     // its index in `for_each_tile`
  int splits;   // split-K: equal parts of the sum, each a tile of its own
  int cluster;  // 1, or 2 blocks with tiles one above the other, which share their loads of b
  // Whether the last column of tiles, which has at most a box of the result's, multiplies only
  // that. These thin tiles come last, to fill what the others leave of their last wave.
  bool thin_edge;
};

// In each split. Those past the end of the sum load zeros.
template <class T, class Tile>
int count_steps(const MatmulArgs& args, Plan plan) {
  return ceil_div(args.k * sizeof(T), kLineBytes * Tile::kLines * plan.splits);
}

// The plan that should finish first, among those whose partial sums fit the workspace.
Plan choose_plan(const MatmulArgs&, const CopiedProduct&, int multiprocessors);

// A few rows or columns past the last full wave of tiles would cost a whole wave more. If they are
// sooner done by a launch of their own, with smaller tiles, this gives the two products.
std::optional<std::array<MatmulArgs, 2>> peel_remainder(const MatmulArgs&, int multiprocessors);

}  // namespace jaxkern::sm90
