// A residual unit's tiles, and how one is laid out in shared memory.
#pragma once

#include "ops/conv/sm90/forward_plan.h"

namespace jaxkern::sm90 {

// A tile has all the channels of the middle signal.
inline constexpr std::array<TileShape, 4> kUnitTiles{{{3, 64}, {3, 96}, {2, 128}, {2, 192}}};

// With an ELU, models have a power of two.
constexpr bool takes_elu(TileShape tile) { return tile.columns % 3 != 0; }

// If so, a tile is one consumer's, and the second layer's weights are resident. Otherwise those
// follow the first layer's through their ring.
constexpr bool takes_turns(TileShape tile) { return tile.columns <= 128; }

inline constexpr int kUnitStagings = 3;       // one being stored, and two residuals on their way
inline constexpr int kUnitTableBytes = 4096;  // for the biases, the middle Snake and the barriers

inline ForwardPlan plan_residual_unit(const ResidualUnitArgs& args) {
  const auto found = std::ranges::find_if(kUnitTiles, [&](TileShape tile) {
    return tile.columns >= args.first.outputs && (args.second.in.snake.alpha || takes_elu(tile));
  });
  const TileShape tile = *found;
  const int rows = takes_turns(tile) ? tile.rows() / kConsumers : tile.rows();
  const int second_bytes = tile.columns * kLineBytes;  // for each box of outputs
  ForwardPlan plan = lay_out(args.first, rows, tile.columns);
  plan.tile = found - kUnitTiles.begin();
  plan.stagings = kUnitStagings, plan.other_bytes = kUnitTableBytes;
  if (takes_turns(tile)) {
    plan.other_bytes += ceil_div(args.second.outputs, kBox) * second_bytes;
  } else {
    plan.weights.stage_bytes = std::max(plan.tap_bytes, second_bytes);
  }
  fill_shared_memory(args.first, plan, /*may_be_resident=*/takes_turns(tile));
  return plan;
}

}  // namespace jaxkern::sm90
