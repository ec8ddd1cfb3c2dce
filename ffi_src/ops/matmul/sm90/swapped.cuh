// A float32 product that reads a [k, n] right operand in place.
//
// From shared memory, tensor cores read TF32 only along the sum. But their left operand may come
// from registers, which can be filled in any order. So this computes the transposed product: its
// rows are the result's columns, and its columns the result's rows.
#pragma once

#include "ops/matmul/sm90/mainloop.cuh"

namespace jaxkern::sm90 {

// A box holds two halves of 32 columns, each as 32 lines along the sum. Of its 64 columns, a thread
// has the two from this one. They are chosen so that the swizzle spreads a warp's loads over all
// banks, and so that its stores fill whole sectors.
__device__ __forceinline__ int first_of_column_pair() {
  const int warp = threadIdx.x / kWarp % kWarpgroupWarps, group = threadIdx.x % kWarp / 4;
  return warp / 2 * 32 + warp % 2 * 8 + group / 2 % 2 * 16 + group / 4 * 4 + group % 2 * 2;
}

// As `multiply_tile`. Half of a step's registers load while the other half's products run.
template <class Tile, int kCount>
__device__ __forceinline__ void multiply_swapped(float (&sums)[kCount], int box_row, int steps,
                                                 TileRing<Tile>& ring) {
  const int column = first_of_column_pair();
  const auto place = [&](int line) {  // in the first slice of the first stage
    const int chunk = (column % 32 / 4) ^ line, half = column / 32 * kBoxBytes / 2;
    return ring.stages->a[0][box_row].bytes + half + line * kLineBytes + chunk * kChunkBytes +
           column % 4 * sizeof(float);
  };
  const char* const places[] = {place(threadIdx.x % 4), place(threadIdx.x % 4 + 4)};
  const Descriptor<Major::K> b(ring.stages->b[0]);
  fence(sums);
#pragma unroll 1
  for (int step = 0; step < steps; ++step, ring.advance()) {
    const int stage = ring.acquire();
#pragma unroll
    for (int first = 0; first < 4; first += 2) {
      uint2 a[2][2];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const char* const from = places[i % 2] + stage + (first + i / 2) * 8 * kLineBytes;
        a[i / 2][i % 2] = *reinterpret_cast<const uint2*>(from);
      }
      cute::warpgroup_arrive();
      wgmma_tf32(sums, a[0], (b + stage).slice(first), step > 0 || first > 0);
      wgmma_tf32(sums, a[1], (b + stage).slice(first + 1), true);
      cute::warpgroup_commit_batch();
      cute::warpgroup_wait<1>();
      if (step > 0 && first == 0) ring.release_previous();
    }
  }
  cute::warpgroup_wait<0>();
  fence(sums);
  ring.release_previous();
}

// As `TileEpilogue`, for an `out` with no gate. Of each box, a thread's value 4j + 2c + h is at
// row 8j + 2 (lane % 4) + h of the result, in column c of its pair.
template <int kRows>
class SwappedEpilogue {
 public:
  using Sums = float[1][kRows / 2];

  __device__ __forceinline__ explicit SwappedEpilogue(const Epilogue& out) : out_(out) {}

  __device__ __forceinline__ void begin(Position tile, int box_row) {
    entry_ = tile.entry + tile.split * out_.batch;
    row_ = tile.column + 2 * (threadIdx.x % 4);
    column_ = tile.row + box_row * kBox + first_of_column_pair();
    if (out_.bias[0].data && column_ < int(out_.n)) {
      bias_ = *reinterpret_cast<const float2*>(out_.bias[0].at<float>(tile.entry, 0, column_));
    }
  }

  __device__ __forceinline__ void finish(const Sums& sums) {
#pragma unroll 1
    for (int box = 0; box < kRows / kBox; ++box, row_ += kBox) {
      out_.finish<kBoxValues>(Fragment{*this, sums, box});
    }
  }

  __device__ __forceinline__ void drain() {}

 private:
  using Values = float[kBoxValues];

  struct Fragment {
    static constexpr bool kHasGate = false;
    const SwappedEpilogue& tile;
    const Sums& sums;
    int box;

    template <int kFirst = 0, int kLast = kRows / kBox, class F>
    __device__ __forceinline__ void for_each(int side, F f) const {
      if constexpr (kLast - kFirst > 1) {
        constexpr int kMiddle = (kFirst + kLast) / 2;
        box < kMiddle ? for_each<kFirst, kMiddle>(side, f) : for_each<kMiddle, kLast>(side, f);
      } else {
#pragma unroll
        for (int i = 0; i < kBoxValues; ++i) {
          f(i, sums[0][kFirst * kBoxValues + i] + (i / 2 % 2 ? tile.bias_.y : tile.bias_.x));
        }
      }
    }

    __device__ __forceinline__ void save(int, const Values& values) const {
      write(tile.out_.z[0], values);
    }
    __device__ __forceinline__ void combine(Values& values) const {
      if (!tile.out_.residual_count) return;
      Values loaded = {};  // apart from the sums, so that the loads are in flight together
      tile.for_each_pair(tile.out_.residuals[0], [&](int i, const float2& pair) {
        loaded[i] = pair.x, loaded[i + 2] = pair.y;
      });
#pragma unroll
      for (int i = 0; i < kBoxValues; ++i) values[i] += loaded[i];
    }
    __device__ __forceinline__ void store(const Values& values) const {
      write(tile.out_.y, values);
    }
    __device__ __forceinline__ void write(const Matrix& matrix, const Values& values) const {
      tile.for_each_pair(matrix, [&](int i, float2& to) { to = {values[i], values[i + 2]}; });
    }
  };

  // Calls `f(i, pair)` with the place of the current box's values i and i + 2.
  template <class F>
  __device__ __forceinline__ void for_each_pair(const Matrix& matrix, F f) const {
    const int rows = column_ < int(out_.n) ? int(out_.m) - row_ : 0;
    float* const first = matrix.at<float>(entry_, row_, column_);
#pragma unroll
    for (int i = 0; i < kBoxValues / 2; ++i) {
      const int row = i / 2 * 8 + i % 2;
      if (row < rows) f(i / 2 * 4 + i % 2, *reinterpret_cast<float2*>(first + row * matrix.pitch));
    }
  }

  const Epilogue& out_;
  int entry_, row_, column_;
  float2 bias_ = {};
};

}  // namespace jaxkern::sm90
