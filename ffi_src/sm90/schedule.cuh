// The order in which the blocks of a Hopper product take its tiles.
#pragma once

#include <algorithm>

#include "common/divisor.h"
#include "cuda/hopper/plan.h"

namespace jaxkern::hopper {

// A block's tile. Columns count those of y: half the tile's, if the product is gated.
struct Position {
  int stretch, entry, row, column;
};

// Clusters take tiles in turn, down bands of rows, so that those at work together cover a
// near-square and find each other's operands in the L2 cache.
class Schedule {
 public:
  template <class Tile>
  Schedule(Tile, const MatmulArgs& args, Plan plan)
      : rows_(Tile::kRows * plan.cluster), columns_(Tile::kColumns / args.sides()) {
    const int64_t down = ceil_div(args.m, rows_), across = ceil_div(args.n, columns_);
    const int64_t height = std::min<int64_t>(down, kBandRows / rows_);
    count_ = plan.stretches * args.batch * down * across;
    require(count_ < 1 << 30, "too large: ", count_, " tiles");
    stretch_ = Divisor<uint32_t>(args.batch * down * across);
    entry_ = Divisor<uint32_t>(down * across);
    band_ = Divisor<uint32_t>(height * across);
    full_bands_ = down / height;
    height_[0] = Divisor<uint32_t>(height);
    height_[1] = Divisor<uint32_t>(std::max<int64_t>(down % height, 1));
  }

  JAXKERN_INLINE int count() const { return count_; }

  __device__ __forceinline__ Position at(int index, int row_in_cluster) const {
    const auto [stretch, in_stretch] = stretch_.divide(index);
    const auto [entry, in_entry] = entry_.divide(in_stretch);
    const auto [band, in_band] = band_.divide(in_entry);
    const auto [column, row] = height_[band >= full_bands_].divide(in_band);
    return {int(stretch), int(entry), int(band * height_[0].value() + row) * rows_ + row_in_cluster,
            int(column) * columns_};
  }

 private:
  static constexpr int kBandRows = 2048;

  int rows_, columns_;
  int64_t count_;
  unsigned full_bands_;
  Divisor<uint32_t> stretch_, entry_, band_;  // the tiles in each
  Divisor<uint32_t> height_[2];               // of a full band and of the last, in tiles
};

}  // namespace jaxkern::hopper
