// The anti-aliased Snake's filters as banded matrices, in the form that tensor cores read.
//
// At ratio 2 with 12 taps, window w joins the slow samples [8w - 8, 8w + 8) to the fast samples
// [16w - 8, 16w + 8), and those fast samples to no others. So over one window a filter is a matrix
// of 16 by 16. Near the ends of a row, its entries also hold the taps that reach past the end.
#pragma once

#include "ops/snake/snake.h"
#include "sm90/mma.cuh"
#include "sm90/pair.cuh"

namespace jaxkern::sm90 {

inline constexpr int kBlockSteps = 8;  // the slow samples from one window to the next

// Where a window lies in a row.
struct WindowPlace {
  int first, length;  // its first slow sample, and the row's count of those

  __device__ __forceinline__ static WindowPlace of(int window, int length) {
    return {(window - 1) * kBlockSteps, length};
  }
  __device__ __forceinline__ static WindowPlace interior() { return of(2, 8 * kBlockSteps); }
};

// kRepeatsSlow is whether it repeats the ends of the slow signal, or those of the fast one.
template <bool kRepeatsSlow>
class BandedFilter {
 public:
  static constexpr int kTaps = 12, kCentre = 5;

  BandedFilter() = default;
  explicit BandedFilter(const Resampler& filter) : tap_{} {
    for (int ends = 0; ends < 4; ++ends) {
      for (int k = 0; k < kTaps; ++k) {
        for (int other = kRepeatsSlow ? k % 2 : 0; other < kTaps; other += 1 + kRepeatsSlow) {
          const int end = (other > k) == kRepeatsSlow ? kAtHead : kAtTail;
          if (other == k || ends & end) tap_[ends][k] += filter.tap[other];
        }
      }
    }
  }

  // Both samples count from the window's first.
  __device__ __forceinline__ float entry(WindowPlace at, int slow, int fast) const {
    const unsigned m = at.first + slow, n = 2 * at.first + kBlockSteps + fast, length = at.length;
    const unsigned k = n + kCentre - 2 * m;
    const unsigned sample = kRepeatsSlow ? m : n, count = kRepeatsSlow ? length : 2 * length;
    const int ends = (sample == 0) * kAtHead + (sample == count - 1) * kAtTail;
    return m < length && n < 2 * length && k < kTaps ? tap_[ends][k] : 0;
  }

 private:
  static constexpr int kAtHead = 1, kAtTail = 2;

  float tap_[4][kTaps];  // for a sample that is at those ends of its row
};

struct BandedFilters {
  BandedFilter<true> up;
  BandedFilter<false> down;

  BandedFilters() = default;
  explicit BandedFilters(const SnakeFilters& filters) : up(filters.up), down(filters.down) {}
};

// A lane's share of one window's matrix, as a sum of kParts matrices of the 16-bit type H.
template <class H, int kParts>
struct alignas(16) Band {
  MmaB part[kParts][2];  // for each half of the columns

  // The rows, which a product sums over, are the slow samples if `kInterpolates`.
  template <bool kInterpolates, class Filter>
  __device__ __forceinline__ void fill(const Filter& filter, WindowPlace at) {
    const int lane = threadIdx.x % kWarp;
    const auto entry = [&](int row, int column) {
      return kInterpolates ? filter.entry(at, row, column) : filter.entry(at, column, row);
    };
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int row = i % 2 * 8 + lane % 4 * 2, column = i / 2 * 8 + lane / 4;
      const auto parts = split<H, kParts>(entry(row, column), entry(row + 1, column));
#pragma unroll
      for (int p = 0; p < kParts; ++p) part[p][i / 2][i % 2] = parts[p];
    }
  }
};

// The same in TF32, for decimating.
struct alignas(16) Tf32Band {
  // Truncation takes this share of a sample, on average over its significand. The taps restore it.
  static constexpr float kTruncated = 0x1p-11f * 0.7213f;

  MmaB part[2][2];  // for each half of the rows, and of the columns

  template <bool kInterpolates, class Filter>
  __device__ __forceinline__ void fill(const Filter& filter, WindowPlace at) {
    static_assert(!kInterpolates);
    const int lane = threadIdx.x % kWarp;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int row = i / 2 * 8 + lane % 4 * 2, column = i % 2 * 8 + lane / 4;
      const auto entry = [&](int r) { return filter.entry(at, column, r) * (1 + kTruncated); };
      const float2 pair = Pair<float>::operand(entry(row), entry(row + 1)).floats();
      part[i / 2][i % 2][0] = bit_cast<uint32_t>(pair.x);
      part[i / 2][i % 2][1] = bit_cast<uint32_t>(pair.y);
    }
  }
};

}  // namespace jaxkern::sm90
