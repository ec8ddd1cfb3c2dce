// The order in which the blocks of a persistent kernel take its tiles.
#pragma once

#include <algorithm>

#include "jaxkern/divisor.h"

namespace jaxkern::sm90 {

// What there is to compute: for each split of the sum, a batch of [m, n].
struct Problem {
  int64_t splits, batch, m, n;
};

// Where a block's tile starts.
struct Position {
  int split, entry, row, column;
};

// Blocks take tiles in turn, down bands of rows, so that those at work together cover a
// near-square and find each other's operands in the L2 cache.
class Schedule {
 public:
  // A tile is `rows` by `columns`. Where blocks work in clusters, it is a cluster's.
  Schedule(Problem problem, int rows, int columns) : rows_(rows), columns_(columns) {
    const int64_t down = ceil_div(problem.m, rows_), across = ceil_div(problem.n, columns_);
    const int64_t height = std::min<int64_t>(down, kBandRows / rows_);
    count_ = problem.splits * problem.batch * down * across;
    require(count_ < 1 << 30, "too large: ", count_, " tiles");
    split_ = Divisor<uint32_t>(problem.batch * down * across);
    entry_ = Divisor<uint32_t>(down * across);
    band_ = Divisor<uint32_t>(height * across);
    full_bands_ = down / height;
    height_[0] = Divisor<uint32_t>(height);
    height_[1] = Divisor<uint32_t>(std::max<int64_t>(down % height, 1));
  }

  JAXKERN_INLINE int count() const { return count_; }

  __device__ __forceinline__ Position at(int index) const {
    const auto [split, in_split] = split_.divide(index);
    const auto [entry, in_entry] = entry_.divide(in_split);
    const auto [band, in_band] = band_.divide(in_entry);
    const auto [column, row] = height_[band >= full_bands_].divide(in_band);
    return {int(split), int(entry), int(band * height_[0].value() + row) * rows_,
            int(column) * columns_};
  }

 private:
  static constexpr int kBandRows = 2048;

  int rows_, columns_;
  int64_t count_;
  unsigned full_bands_;
  Divisor<uint32_t> split_, entry_, band_;  // the tiles in each
  Divisor<uint32_t> height_[2];             // of a full band and of the last, in tiles
};

}  // namespace jaxkern::sm90
