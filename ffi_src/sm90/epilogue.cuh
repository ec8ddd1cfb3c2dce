// The Hopper product's epilogue: bias, activation and gate on the sums in registers, then stores.
//
// A warp has 16 rows of the tile, and takes them a box of 64 columns at a time. Of each box, a
// thread has 32 values: value 4j + 2h + c is at row lane / 4 + 8h, column 8j + 2 (lane % 4) + c.
#pragma once

#include <cute/arch/copy_sm90.hpp>

#include "cuda/hopper/pipeline.cuh"

namespace jaxkern::hopper {

inline constexpr int kWarpRows = 16;
using Fragment = float[kWarpRows * kBox / kWarp];

// One warp's rows of a box, on their way out.
struct alignas(1024) Staging {
  uint4 chunk[kWarpRows][8];
};

template <class T>
__device__ __forceinline__ uint32_t pack(float low, float high) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    return bit_cast<uint32_t>(__floats2bfloat162_rn(low, high));
  } else {
    return bit_cast<uint32_t>(__floats2half2_rn(low, high));
  }
}

template <class T>
__device__ __forceinline__ float2 unpack(float bits) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    return __bfloat1622float2(bit_cast<__nv_bfloat162>(bits));
  } else {
    return __half22float2(bit_cast<__half2>(bits));
  }
}

template <class T, class Tile>
class Epilogue {
 public:
  // `staging` is this warp's, and `biases` this warpgroup's.
  __device__ __forceinline__ Epilogue(const Parameters& p, Staging* staging, float2* biases,
                                      int consumer)
      : p_(p), staging_(staging), biases_(biases), consumer_(consumer) {}

  // Before the main loop, which hides the latency of the bias.
  __device__ __forceinline__ void begin(Position tile) {
    tile_ = tile;
    tile_.entry += tile.stretch * p_.args.batch;
    tile_.row += consumer_ % Tile::kBoxesDown * kBox + threadIdx.x / kWarp % 4 * kWarpRows;
    const int column = 2 * (threadIdx.x % 128),
              side = p_.args.gated && column >= Tile::kColumns / 2;
    const int first = tile.column + column - side * Tile::kColumns / 2;
    if (!has_bias() || column >= Tile::kColumns || first >= p_.args.n) return;
    const Matrix& bias = p_.args.bias[side];
    if (has_float_bias()) {
      bias_ = *reinterpret_cast<const float2*>(bias.at<float>(tile.entry, 0, first));
    } else {
      bias_.x = *reinterpret_cast<const float*>(bias.at<T>(tile.entry, 0, first));
    }
  }

  template <int kCount>
  __device__ __forceinline__ void finish(const float (&sums)[kCount]) {
    const MatmulArgs& args = p_.args;
    if (has_bias()) {
      cutlass::arch::NamedBarrier::sync(128, consumer_);  // the last tile's have been read
      biases_[threadIdx.x % 128] = has_float_bias() ? bias_ : unpack<T>(bias_.x);
      cutlass::arch::NamedBarrier::sync(128, consumer_);
    }
    if (tile_.row >= args.m) return;

    // Not unrolled: the code runs once for each tile, and would miss the instruction cache.
    const int boxes = args.gated ? Tile::kBoxesAcross / 2 : Tile::kBoxesAcross;
#pragma unroll 1
    for (int box = 0; box < boxes; ++box) {
      const int column = tile_.column + box * kBox;
      if (column >= args.n) break;
      Fragment values;
      // The side that is activated comes last. The other is taken here only to be saved.
#pragma unroll 1
      for (int side = args.z[0].data ? 0 : args.gated; side <= args.gated; ++side) {
        take<0, Tile::kBoxesAcross>(sums, side * boxes + box,
                                    [&](int i, float z) { values[i] = z; });
        if (args.z[0].data) store(values, p_.z[side], args.z[side], column);
      }
      if (!args.y.data) continue;
      dispatch_activation(args.activation, [&](auto f) {
#pragma unroll
        for (float& x : values) x = f(x).value;
      });
      if (args.gated)
        take<0, Tile::kBoxesAcross / 2>(sums, box, [&](int i, float z) { values[i] *= z; });
      store(values, p_.y, args.y, column);
    }
  }

  // Shared memory must outlive the stores that read it.
  __device__ __forceinline__ void drain() { cute::tma_store_wait<0>(); }

 private:
  __device__ __forceinline__ bool has_bias() const { return p_.args.bias[0].data; }
  __device__ __forceinline__ bool has_float_bias() const {
    return sizeof(T) == 4 || p_.args.float_bias;
  }

  // Calls `f(i, sum + bias)` over a box in [kFirst, kLast). Registers need constant indices.
  template <int kFirst, int kLast, int kCount, class F>
  __device__ __forceinline__ void take(const float (&sums)[kCount], int box, F f) const {
    if constexpr (kLast - kFirst > 1) {
      constexpr int kMiddle = (kFirst + kLast) / 2;
      box < kMiddle ? take<kFirst, kMiddle>(sums, box, f) : take<kMiddle, kLast>(sums, box, f);
    } else {
      constexpr int kSize = std::extent_v<Fragment>;
#pragma unroll
      for (int i = 0; i < kSize; ++i) {
        const float2 bias = biases_[kFirst * kBox / 2 + i / 4 * 4 + threadIdx.x % 4];
        f(i, sums[kFirst * kSize + i] + (i % 2 ? bias.y : bias.x));
      }
    }
  }

  __device__ __forceinline__ void store(const Fragment& values, const CUtensorMap& map,
                                        const Matrix& matrix, int column) {
    if constexpr (sizeof(T) == 2) {
      if (!p_.args.float_result) return store_halves(values, map, column);
    }
    store_floats(values, matrix, column);
  }

  // Four lanes fill a sector, so floats go straight to memory.
  __device__ __forceinline__ void store_floats(const Fragment& values, const Matrix& matrix,
                                               int column) const {
    const int lane = threadIdx.x % kWarp, columns = p_.args.n - column;
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const int row = tile_.row + lane / 4 + 8 * h;
      float2* const to =
          reinterpret_cast<float2*>(matrix.at<float>(tile_.entry, row, column)) + lane % 4;
#pragma unroll
      for (int j = 0; j < 8; ++j) {
        if (row < p_.args.m && 8 * j < columns)
          to[4 * j] = {values[4 * j + 2 * h], values[4 * j + 2 * h + 1]};
      }
    }
  }

  __device__ __forceinline__ void store_halves(const Fragment& values, const CUtensorMap& map,
                                               int column) {
    const int lane = threadIdx.x % kWarp, row = lane % kWarpRows;
    Staging& staging = staging_[stores_++ % Tile::kStagings];
    cute::tma_store_wait<Tile::kStagings - 1>();
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 4; ++i) {  // 16 columns at a time, swizzled as TMA expects
      const float* const v = values + 8 * i;
      uint4& to = staging.chunk[row][(2 * i + lane / kWarpRows) ^ (row % 8)];
      cute::SM90_U32x4_STSM_N::copy(pack<T>(v[0], v[1]), pack<T>(v[2], v[3]), pack<T>(v[4], v[5]),
                                    pack<T>(v[6], v[7]), reinterpret_cast<cute::uint128_t&>(to));
    }
    cute::tma_store_fence();
    __syncwarp();
    if (lane == 0) {
      cute::SM90_TMA_STORE_3D::copy(&map, &staging, column, tile_.row, tile_.entry);
      cute::tma_store_arrive();
    }
  }

  const Parameters& p_;
  Staging* const staging_;
  float2* const biases_;  // zeros if there is no bias
  const int consumer_;
  Position tile_;     // this warp's rows of it
  float2 bias_ = {};  // two columns' bits. To convert them early would be to wait for the load.
  unsigned stores_ = 0;
};

}  // namespace jaxkern::hopper
