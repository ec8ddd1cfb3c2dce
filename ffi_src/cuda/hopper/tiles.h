// The Hopper product's tiles.
#pragma once

#include "common/matmul.h"

namespace jaxkern::hopper {

// Operands move in boxes of 64 lines, each of the 128 bytes that TMA swizzles.
inline constexpr int kBox = 64, kLineBytes = 128, kBoxBytes = kBox * kLineBytes;

// How a block's consumer warpgroups divide its work.
enum class Crew {
  kSharing,     // one for each row of boxes in the tile
  kTakingTurns  // two, each with a tile of its own: one's epilogue hides behind the other's
                // products
};

template <Crew kCrew, int kBoxesDown_, int kBoxesAcross_, int kStages_, int kStagings_,
          int kParts_ = 1>
struct Tile {
  static constexpr int kBoxesDown = kBoxesDown_, kBoxesAcross = kBoxesAcross_;
  static constexpr int kStages = kStages_;      // loads in flight, which share memory with...
  static constexpr int kStagings = kStagings_;  // each warp's stores in flight
  static constexpr int kParts = kParts_;        // of each element; see tf32.cuh

  static constexpr bool kTakesTurns = kCrew == Crew::kTakingTurns;
  static constexpr int kConsumers = kTakesTurns ? 2 : kBoxesDown;
  static constexpr int kSharers = kTakesTurns ? 1 : kConsumers;  // of one tile
  static constexpr int kOwnBoxesDown = kBoxesDown / kSharers;
  static constexpr int kRows = kBoxesDown * kBox, kColumns = kBoxesAcross * kBox;
  static constexpr int kThreads = 128 * (1 + kConsumers);

  using Sums = float[kOwnBoxesDown][kColumns / 2];  // a consumer thread's
};

using LargeTile =
    Tile<Crew::kSharing, 2, 4, 4, 2>;  // 128 × 256: the least traffic for each product
using MediumTile = Tile<Crew::kSharing, 2, 3, 5, 1>;  // 128 × 192: where that fills the GPU evenly
using TurnTile =
    Tile<Crew::kTakingTurns, 1, 4, 5, 1>;            // for short sums, where the epilogue matters
using SmallTile = Tile<Crew::kSharing, 1, 2, 8, 2>;  // 64 × 128: for few rows, or few tiles

// Split operands need three sets of sums, which leaves room for 128 columns.
using LargeSplitTile = Tile<Crew::kSharing, 2, 2, 3, 1, 2>;
using SmallSplitTile = Tile<Crew::kSharing, 1, 2, 4, 1, 2>;

// Calls `f.template operator()<T, Tile>(index)` for each tile that is compiled for these operands.
template <class F>
void for_each_tile(const MatmulArgs& args, F&& f) {
  const auto each = [&]<class T, class... Tiles>() {
    int index = 0;
    (f.template operator()<T, Tiles>(index++), ...);
  };
  dispatch_float(args.dtype, [&]<class T>() {
    if constexpr (sizeof(T) == 2) {
      each.template
      operator()<T, LargeTile, MediumTile, TurnTile, SmallTile,
                 Tile<Crew::kTakingTurns, 2, 2, 6, 2>, Tile<Crew::kSharing, 2, 3, 4, 3>,
                 Tile<Crew::kSharing, 2, 4, 3, 4>, Tile<Crew::kTakingTurns, 2, 2, 5, 4>,
                 Tile<Crew::kTakingTurns, 2, 3, 5, 1>, Tile<Crew::kSharing, 1, 1, 12, 1>>();
    } else if (args.highest_precision) {
      each.template operator()<T, LargeSplitTile, SmallSplitTile>();
    } else {
      each.template
      operator()<T, LargeTile, SmallTile, MediumTile, Tile<Crew::kTakingTurns, 2, 2, 6, 1>>();
    }
  });
}

}  // namespace jaxkern::hopper
