// The Hopper product's tiles, the rule that chooses one, and the order in which blocks take them.
#pragma once

#include <algorithm>

#include "common/divisor.h"
#include "common/matmul.h"

namespace jaxkern::hopper {

// Operands move in boxes of 64 × 64 elements, whose lines are the 128 bytes that TMA swizzles.
inline constexpr int kBox = 64, kBoxBytes = kBox * kBox * 2;

// Each consumer warpgroup sums one row of `kBoxesAcross` boxes. The blocks of a cluster take tiles
// one above the other, and each loads its share of their columns of b for all.
template <int kConsumers_, int kBoxesAcross_, int kCluster_, int kStages_, int kStagings_>
struct Tile {
  static constexpr int kConsumers = kConsumers_, kBoxesAcross = kBoxesAcross_, kCluster = kCluster_;
  static constexpr int kStages = kStages_;      // as many as shared memory holds
  static constexpr int kStagings = kStagings_;  // stores that a warp may have in flight
  static constexpr int kRows = kConsumers * kBox, kColumns = kBoxesAcross * kBox;
  static constexpr int kThreads = 128 * (1 + kConsumers);
};

using LargeTile = Tile<2, 4, 2, 4, 2>;   // 128 × 256: the least traffic for each product
using MediumTile = Tile<2, 2, 2, 6, 2>;  // 128 × 128
using SmallTile = Tile<1, 2, 1, 8, 2>;   // 64 × 128: for few rows, or few tiles

// A cluster's tile. Columns count those of y: half the tile's, if the product is gated.
struct Position {
  int entry, row, column;
};

// Clusters take tiles in turn, down bands of a few rows, so that those at work together cover a
// near-square and find each other's operands in the L2 cache.
class Schedule {
 public:
  template <class Tile>
  Schedule(Tile, const MatmulArgs& args)
      : rows_(Tile::kRows * Tile::kCluster), columns_(Tile::kColumns / (args.gated ? 2 : 1)) {
    const int64_t down = ceil_div(args.m, rows_), across = ceil_div(args.n, columns_);
    const int64_t height = std::min<int64_t>(down, kBandRows);
    count_ = args.batch * down * across;
    require(count_ < 1 << 30, "too large: ", count_, " tiles");
    entry_ = Divisor<uint32_t>(down * across), band_ = Divisor<uint32_t>(height * across);
    full_bands_ = down / height;
    height_[0] = Divisor<uint32_t>(height),
    height_[1] = Divisor<uint32_t>(std::max<int64_t>(down % height, 1));
  }

  JAXKERN_INLINE int count() const { return count_; }

  __device__ __forceinline__ Position operator[](int index) const {
    const auto [entry, in_entry] = entry_.divide(index);
    const auto [band, in_band] = band_.divide(in_entry);
    const auto [column, row] = height_[band >= full_bands_].divide(in_band);
    return {int(entry), int(band * height_[0].value() + row) * rows_, int(column) * columns_};
  }

 private:
  static constexpr int kBandRows = 8;

  int rows_, columns_;
  int64_t count_;
  unsigned full_bands_;
  Divisor<uint32_t> entry_, band_, height_[2];  // tiles in each; rows in a full band and the last
};

// Calls `f(tile)` with the tile that should finish first: the fewest waves, weighted by the time of
// one. A smaller tile moves more bytes for each product, so its time is not in proportion.
template <class F>
void dispatch_tile(const MatmulArgs& args, int multiprocessors, F&& f) {
  const auto time = [&]<class Tile>(Tile tile, int wave_time) {
    return int64_t{wave_time} *
           ceil_div(Schedule(tile, args).count(), multiprocessors / Tile::kCluster);
  };
  const int64_t large = time(LargeTile{}, 100), medium = time(MediumTile{}, 58),
                small = time(SmallTile{}, 38);
  if (large <= std::min(medium, small)) return f(LargeTile{});
  return medium <= small ? f(MediumTile{}) : f(SmallTile{});
}

}  // namespace jaxkern::hopper
