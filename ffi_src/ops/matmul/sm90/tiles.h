// The Hopper product's tiles.
#pragma once

#include "ops/matmul/matmul.h"
#include "sm90/box.h"

namespace jaxkern::sm90 {

// Each consumer warpgroup sums one row of `kBoxesAcross` boxes. A tile with a row for each consumer
// is cooperative. Otherwise they ping-pong: each has its own tile, and one's epilogue hides behind
// the other's products.
template <int kConsumers_, int kBoxesDown_, int kBoxesAcross_, int kStages_, int kStagings_ = 2,
          bool k3xTf32_ = false>
struct Tile {
  static constexpr int kConsumers = kConsumers_;
  static constexpr int kBoxesDown = kBoxesDown_, kBoxesAcross = kBoxesAcross_;
  static constexpr int kStages = kStages_;      // as many as shared memory holds
  static constexpr int kStagings = kStagings_;  // stores that a warp may have in flight
  static constexpr bool k3xTf32 = k3xTf32_;
  static constexpr int kParts = k3xTf32 ? 2 : 1;  // of each element: the high and the low
  static constexpr int kRows = kBoxesDown * kBox, kColumns = kBoxesAcross * kBox;
  static constexpr int kThreads = kWarpgroup * (1 + kConsumers);
  static constexpr bool kPingPong = kBoxesDown < kConsumers;
};

using LargeTile = Tile<2, 2, 4, 4>;  // 128 × 256, cooperative: the least traffic for each product
using MediumTile = Tile<2, 2, 3, 5, 1>;    // 128 × 192: where that fills the GPU more evenly
using PingPongTile = Tile<2, 1, 4, 5, 1>;  // 64 × 256: for short sums, where the epilogue matters
using SmallTile = Tile<1, 1, 2, 8>;        // 64 × 128: for few rows, or few tiles

// 3xTF32 needs three sets of sums, which leaves room for 128 columns.
using Large3xTf32Tile = Tile<2, 2, 2, 3, 1, true>;
using Small3xTf32Tile = Tile<1, 1, 2, 4, 1, true>;

// Calls `f.template operator()<T, Tile>(index)` for each tile that is compiled for these operands.
template <class F>
void for_each_tile(const MatmulArgs& args, F&& f) {
  const auto each = [&]<class T, class... Tiles>() {
    int index = 0;
    (f.template operator()<T, Tiles>(index++), ...);
  };
  dispatch_float(args.dtype, [&]<class T>() {
    if constexpr (!std::is_same_v<T, float>) {
      each.template operator()<T, LargeTile, MediumTile, PingPongTile, SmallTile>();
    } else if (args.highest_precision) {
      each.template operator()<T, Large3xTf32Tile, Small3xTf32Tile>();
    } else {
      each.template operator()<T, LargeTile, MediumTile, SmallTile>();
    }
  });
}

}  // namespace jaxkern::sm90
