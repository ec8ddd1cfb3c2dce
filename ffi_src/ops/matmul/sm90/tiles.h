// The Hopper product's tiles.
#pragma once

#include "ops/matmul/matmul.h"
#include "sm90/box.h"

namespace jaxkern::sm90 {

enum class Kind {
  kGeneral,   // any epilogue
  kDeferred,  // a linear one with 16-bit results, whose stores overlap the next tile
  kSwapped,   // float32 with no copy of b: the tile's rows are the result's columns
  k3xTf32,
};

// Each consumer warpgroup sums one row of `kBoxesAcross` boxes. A tile with a row for each consumer
// is cooperative. Otherwise they ping-pong: each has its own tile, and one's epilogue hides behind
// the other's products.
template <int kConsumers_, int kBoxesDown_, int kBoxesAcross_, int kStages_, int kStagings_ = 2,
          Kind kKind = Kind::kGeneral, int kLines_ = 1>
struct Tile {
  static constexpr int kConsumers = kConsumers_;
  static constexpr int kBoxesDown = kBoxesDown_, kBoxesAcross = kBoxesAcross_;
  static constexpr int kStages = kStages_;      // as many as shared memory holds
  static constexpr int kStagings = kStagings_;  // stores that a warp may have in flight
  static constexpr bool kIsDeferred = kKind == Kind::kDeferred;
  static constexpr bool k3xTf32 = kKind == Kind::k3xTf32, kIsSwapped = kKind == Kind::kSwapped;
  // In a step. A lone consumer needs more to hide its waits behind. 3xTF32 has the high parts in
  // one, and the low in the other.
  static constexpr int kLines = kLines_;
  static constexpr int kRows = kBoxesDown * kBox, kColumns = kBoxesAcross * kBox;
  static constexpr int kThreads = kWarpgroup * (1 + kConsumers);
  static constexpr bool kPingPong = kBoxesDown < kConsumers;
  static constexpr bool kMayBeThin = kBoxesAcross > 2 && !kPingPong && !kIsSwapped;  // see `Plan`
};

using LargeTile = Tile<2, 2, 4, 4>;  // 128 × 256, cooperative: the least traffic for each product
using MediumTile = Tile<2, 2, 3, 5, 1>;    // 128 × 192: where that fills the GPU more evenly
using SquareTile = Tile<2, 2, 2, 6>;       // 128 × 128: likewise
using PingPongTile = Tile<2, 1, 4, 5, 1>;  // 64 × 256: for short sums, where the epilogue matters
using SmallTile = Tile<1, 1, 2, 8>;        // 64 × 128: for few rows, or few tiles
using TinyTile = Tile<1, 1, 1, 6, 2, Kind::kGeneral, 2>;  // 64 × 64: for fewer still

using LargeLinearTile = Tile<2, 2, 4, 4, 2, Kind::kDeferred>;
using MediumLinearTile = Tile<2, 2, 3, 4, 3, Kind::kDeferred>;
using SquareLinearTile = Tile<2, 2, 2, 6, 2, Kind::kDeferred>;
using SmallLinearTile = Tile<1, 1, 2, 8, 2, Kind::kDeferred>;
using TinyLinearTile = Tile<1, 1, 1, 6, 1, Kind::kDeferred, 2>;

using LargeSwappedTile = Tile<2, 2, 4, 4, 1, Kind::kSwapped>;
using SquareSwappedTile = Tile<2, 2, 2, 6, 1, Kind::kSwapped>;

// 3xTF32 needs three sets of sums, which leaves room for 128 columns.
using Large3xTf32Tile = Tile<2, 2, 2, 3, 1, Kind::k3xTf32, 2>;
using Small3xTf32Tile = Tile<1, 1, 2, 4, 1, Kind::k3xTf32, 2>;

// What a tile's rows and columns divide.
struct TiledShape {
  int rows, columns;
};

template <class Tile>
JAXKERN_INLINE TiledShape tiled_shape(const Epilogue& out) {
  const int m = out.m, n = out.n;
  return Tile::kIsSwapped ? TiledShape{n, m} : TiledShape{m, n};
}

// Calls `f.template operator()<T, Tile>(index)` for each tile that is compiled for these operands.
template <class F>
void for_each_tile(const MatmulArgs& args, F&& f) {
  const auto each = [&]<class T, class... Tiles>() {
    int index = 0;
    (f.template operator()<T, Tiles>(index++), ...);
  };
  dispatch_float(args.dtype, [&]<class T>() {
    if constexpr (!std::is_same_v<T, float>) {
      each.template operator()<T, LargeTile, MediumTile, SquareTile, PingPongTile, SmallTile,
                               TinyTile, LargeLinearTile, MediumLinearTile, SquareLinearTile,
                               SmallLinearTile, TinyLinearTile>();
    } else if (args.highest_precision) {
      each.template operator()<T, Large3xTf32Tile, Small3xTf32Tile>();
    } else {
      each.template
      operator()<T, LargeTile, MediumTile, SmallTile, LargeSwappedTile, SquareSwappedTile>();
    }
  });
}

}  // namespace jaxkern::sm90
