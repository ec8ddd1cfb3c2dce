// The Hopper product's tiles, the rule that chooses one, and the order in which blocks take them.
#pragma once

#include <algorithm>

#include "common/divisor.h"
#include "common/matmul.h"

namespace jaxkern::hopper {

// Operands move in boxes of 64 × 64 elements, whose lines are the 128 bytes that TMA swizzles.
inline constexpr int kBox = 64, kBoxBytes = kBox * kBox * 2;

// Each consumer warpgroup sums one row of `kBoxesAcross` boxes. Consumers share a tile if it has a
// row for each. Otherwise they take tiles in turns, and one's epilogue hides behind the other's
// products. The blocks of a cluster take tiles one above the other, and each loads its share of
// their columns of b for all.
template <int kConsumers_, int kBoxesDown_, int kBoxesAcross_, int kCluster_, int kStages_,
          int kStagings_ = 2>
struct Tile {
  static constexpr int kConsumers = kConsumers_, kCluster = kCluster_;
  static constexpr int kBoxesDown = kBoxesDown_, kBoxesAcross = kBoxesAcross_;
  static constexpr int kStages = kStages_;      // as many as shared memory holds
  static constexpr int kStagings = kStagings_;  // stores that a warp may have in flight
  static constexpr int kRows = kBoxesDown * kBox, kColumns = kBoxesAcross * kBox;
  static constexpr int kThreads = 128 * (1 + kConsumers);
  static constexpr bool kTakesTurns = kBoxesDown < kConsumers;
};

using LargeTile = Tile<2, 2, 4, 2, 4>;    // 128 × 256: the least traffic for each product
using TurnTile = Tile<2, 1, 4, 2, 5, 1>;  // 64 × 256: for short sums, where the epilogue matters
using SmallTile = Tile<1, 1, 2, 1, 8>;    // 64 × 128: for few rows, or few tiles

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

  __device__ __forceinline__ Position at(int index, int row_in_cluster) const {
    const auto [entry, in_entry] = entry_.divide(index);
    const auto [band, in_band] = band_.divide(in_entry);
    const auto [column, row] = height_[band >= full_bands_].divide(in_band);
    return {int(entry), int(band * height_[0].value() + row) * rows_ + row_in_cluster,
            int(column) * columns_};
  }

 private:
  static constexpr int kBandRows = 8;

  int rows_, columns_;
  int64_t count_;
  unsigned full_bands_;
  Divisor<uint32_t> entry_, band_, height_[2];  // tiles in each; rows in a full band and the last
};

// Calls `f(tile)` with the tile that should finish first, by a model fitted on Hopper. A smaller
// tile moves more bytes for each product, so its steps are not faster in proportion.
template <class F>
void dispatch_tile(const MatmulArgs& args, int multiprocessors, F&& f) {
  const auto nanoseconds = [&]<class Tile>(Tile tile, int64_t step, int64_t epilogue) {
    const int64_t waves = ceil_div(Schedule(tile, args).count(), multiprocessors / Tile::kCluster);
    return waves * ceil_div(args.k, kBox) * step + (Tile::kTakesTurns ? 1 : waves) * epilogue;
  };
  const int64_t large = nanoseconds(LargeTile{}, 600, 3000),
                turns = nanoseconds(TurnTile{}, 335, 2000);
  const int64_t small = nanoseconds(SmallTile{}, 220, 1000);
  if (large <= std::min(turns, small)) return f(LargeTile{});
  return turns <= small ? f(TurnTile{}) : f(SmallTile{});
}

}  // namespace jaxkern::hopper
