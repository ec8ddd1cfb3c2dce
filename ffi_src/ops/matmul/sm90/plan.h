// How a product is divided among the multiprocessors.
#pragma once

#include "cuda/hopper/tiles.h"

namespace jaxkern::hopper {

struct Plan {
  int tile;       // its index in `for_each_tile`
  int cluster;    // blocks that take tiles one above the other, and share their loads of b
  int stretches;  // equal parts of the sum, each a tile of its own; see partial_sums.cuh
};

// In each stretch. Those past the end of the sum load zeros.
template <class T, class Tile>
int count_steps(const MatmulArgs& args, Plan plan) {
  return ceil_div(args.k * sizeof(T), kLineBytes * Tile::kParts * plan.stretches);
}

// The plan that should finish first, among those whose partial sums fit the workspace.
Plan choose_plan(const MatmulArgs&, int multiprocessors);

}  // namespace jaxkern::hopper
