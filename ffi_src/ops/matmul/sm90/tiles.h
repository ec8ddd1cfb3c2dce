// The Hopper product's tiles.
#pragma once

#include "common/matmul.h"

namespace jaxkern::hopper {

// Operands move in boxes of 64 lines, each of the 128 bytes that TMA swizzles.
inline constexpr int kBox = 64, kLineBytes = 128, kBoxBytes = kBox * kLineBytes;

// Each consumer warpgroup sums one row of `kBoxesAcross` boxes. Consumers share a tile if it has a
// row for each. Otherwise they take tiles in turns, and one's epilogue hides behind the other's
// products.
template <int kConsumers_, int kBoxesDown_, int kBoxesAcross_, int kStages_, int kStagings_ = 2,
          int kParts_ = 1>
struct Tile {
  static constexpr int kConsumers = kConsumers_;
  static constexpr int kBoxesDown = kBoxesDown_, kBoxesAcross = kBoxesAcross_;
  static constexpr int kStages = kStages_;      // as many as shared memory holds
  static constexpr int kStagings = kStagings_;  // stores that a warp may have in flight
  static constexpr int kParts = kParts_;        // of each element; see tf32.cuh
  static constexpr int kRows = kBoxesDown * kBox, kColumns = kBoxesAcross * kBox;
  static constexpr int kThreads = 128 * (1 + kConsumers);
  static constexpr bool kTakesTurns = kBoxesDown < kConsumers;
};

using LargeTile = Tile<2, 2, 4, 4>;      // 128 × 256: the least traffic for each product
using MediumTile = Tile<2, 2, 3, 5, 1>;  // 128 × 192: where that fills the GPU more evenly
using TurnTile = Tile<2, 1, 4, 5, 1>;    // 64 × 256: for short sums, where the epilogue matters
using SmallTile = Tile<1, 1, 2, 8>;      // 64 × 128: for few rows, or few tiles

// Split operands need three sets of sums, which leaves room for 128 columns.
using LargeSplitTile = Tile<2, 2, 2, 3, 1, 2>;
using SmallSplitTile = Tile<1, 1, 2, 4, 1, 2>;

// Calls `f.template operator()<T, Tile>(index)` for each tile that is compiled for these operands.
template <class F>
void for_each_tile(const MatmulArgs& args, F&& f) {
  const auto each = [&]<class T, class... Tiles>() {
    int index = 0;
    (f.template operator()<T, Tiles>(index++), ...);
  };
  dispatch_float(args.dtype, [&]<class T>() {
    if constexpr (sizeof(T) == 2) {
      each.template operator()<T, LargeTile, MediumTile, TurnTile, SmallTile>();
    } else if (args.highest_precision) {
      each.template operator()<T, LargeSplitTile, SmallSplitTile>();
    } else {
      each.template operator()<T, LargeTile, MediumTile, SmallTile>();
    }
  });
}

}  // namespace jaxkern::hopper
