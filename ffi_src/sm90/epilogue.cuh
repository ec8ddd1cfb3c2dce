// Runs the epilogue on wgmma's sums, where they lie in registers.
//
// A warp has 16 rows of the tile, and takes them a box of 64 columns at a time. Of each box, a
// thread has 32 values: value 4j + 2h + c is at row lane / 4 + 8h, column 8j + 2 (lane % 4) + c.
// A gated tile has the value's columns in its left half and the gate's in its right.
#pragma once

#include <cute/arch/copy_sm90.hpp>

#include "jaxkern/epilogue.h"
#include "sm90/roles.cuh"
#include "sm90/schedule.cuh"
#include "sm90/tma.cuh"

namespace jaxkern::sm90 {

inline constexpr int kWarpRows = kBox / kWarpgroupWarps, kBoxValues = kWarpRows * kBox / kWarp;

// One warp's rows of a box, on their way out.
struct alignas(1024) Staging {
  uint4 chunk[kWarpRows][8];
};

// One consumer's biases for its tile. They must start as zeros.
struct Biases {
  float2 pair[kWarpgroup];

  __device__ __forceinline__ void clear() { pair[threadIdx.x % kWarpgroup] = {}; }
};

// TMA stores the 16-bit results.
struct EpilogueMaps {
  CUtensorMap y, z[2];
};

template <class T>
EpilogueMaps make_epilogue_maps(const Epilogue& out) {
  const auto map = [&](const Matrix& matrix) {
    return matrix.data && !out.float_result
               ? make_tensor_map<T>(matrix, out.batch, out.m, out.n, kWarpRows)
               : CUtensorMap{};
  };
  return {map(out.y), {map(out.z[0]), map(out.z[1])}};
}

// A warp may have kStagings stores in flight.
template <class T, int kBoxesAcross, int kStagings>
class TileEpilogue {
 public:
  // `staging` is this warp's.
  __device__ __forceinline__ TileEpilogue(const Epilogue& out, const EpilogueMaps& maps,
                                          Staging* staging, Biases& biases, int consumer)
      : out_(out), maps_(maps), staging_(staging), biases_(biases.pair), consumer_(consumer) {}

  // Before the main loop, which hides the latency of the bias. This consumer has the tile's row of
  // boxes number `box_row`.
  __device__ __forceinline__ void begin(Position tile, int box_row) {
    tile_ = tile;
    tile_.entry += tile.split * out_.batch;
    tile_.row += box_row * kBox + threadIdx.x / kWarp % kWarpgroupWarps * kWarpRows;
    const int column = 2 * (threadIdx.x % kWarpgroup),
              side = out_.gated() && column >= kColumns / 2;
    const int first = tile.column + column - side * kColumns / 2;
    if (!has_bias() || column >= kColumns || first >= out_.n) return;
    const Matrix& bias = out_.bias[side];
    if (has_float_bias()) {
      bias_ = *reinterpret_cast<const float2*>(bias.at<float>(tile.entry, 0, first));
    } else {
      bias_.x = *reinterpret_cast<const float*>(bias.at<T>(tile.entry, 0, first));
    }
  }

  __device__ __forceinline__ void finish(const float (&sums)[kBoxesAcross * kBoxValues]) {
    if (has_bias()) {
      sync_consumer(consumer_);  // the last tile's have been read
      biases_[threadIdx.x % kWarpgroup] = bias_pair();
      sync_consumer(consumer_);
    }
    if (tile_.row >= out_.m) return;

    // Not unrolled: the code runs once for each tile, and would miss the instruction cache.
    const int boxes = out_.gated() ? kBoxesAcross / 2 : kBoxesAcross;
#pragma unroll 1
    for (int box = 0; box < boxes; ++box) {
      const int column = tile_.column + box * kBox;
      if (column >= out_.n) break;
      out_.finish<kBoxValues>(BoxFragment{*this, sums, box, boxes, column});
    }
  }

  // Shared memory must outlive the stores that read it.
  __device__ __forceinline__ void drain() { cute::tma_store_wait<0>(); }

 private:
  static constexpr int kColumns = kBoxesAcross * kBox;
  static constexpr bool kIsHalf = !std::is_same_v<T, float>;
  using Values = float[kBoxValues];

  // One box of y, as `Epilogue::finish` sees it.
  struct BoxFragment {
    TileEpilogue& tile;
    const float (&sums)[kBoxesAcross * kBoxValues];
    int box, boxes, column;

    template <class F>
    __device__ __forceinline__ void for_each(int side, F f) const {
      tile.template take<0, kBoxesAcross>(sums, side * boxes + box, f);
    }
    template <class F>
    __device__ __forceinline__ void for_each_value(F f) const {
      tile.template take<0, kBoxesAcross / 2>(sums, box, f);
    }
    __device__ __forceinline__ void save(int side, const Values& values) const {
      tile.store(values, tile.maps_.z[side], tile.out_.z[side], column);
    }
    __device__ __forceinline__ void store(const Values& values) const {
      tile.store(values, tile.maps_.y, tile.out_.y, column);
    }
  };

  __device__ __forceinline__ bool has_bias() const { return out_.bias[0].data; }
  __device__ __forceinline__ bool has_float_bias() const { return !kIsHalf || out_.float_bias; }

  __device__ __forceinline__ float2 bias_pair() const {
    if constexpr (kIsHalf) {
      return has_float_bias() ? bias_ : Element<T>::unpack(bit_cast<uint32_t>(bias_.x));
    } else {
      return bias_;
    }
  }

  // Calls `f(i, sum + bias)` over a box in [kFirst, kLast). Registers need constant indices.
  template <int kFirst, int kLast, int kCount, class F>
  __device__ __forceinline__ void take(const float (&sums)[kCount], int box, F f) const {
    if constexpr (kLast - kFirst > 1) {
      constexpr int kMiddle = (kFirst + kLast) / 2;
      box < kMiddle ? take<kFirst, kMiddle>(sums, box, f) : take<kMiddle, kLast>(sums, box, f);
    } else {
#pragma unroll
      for (int i = 0; i < kBoxValues; ++i) {
        const float2 bias = biases_[kFirst * kBox / 2 + i / 4 * 4 + threadIdx.x % 4];
        f(i, sums[kFirst * kBoxValues + i] + (i % 2 ? bias.y : bias.x));
      }
    }
  }

  __device__ __forceinline__ void store(const Values& values, const CUtensorMap& map,
                                        const Matrix& matrix, int column) {
    if constexpr (kIsHalf) {
      if (!out_.float_result) return store_halves(values, map, column);
    }
    store_floats(values, matrix, column);
  }

  // Four lanes fill a sector, so floats go straight to memory.
  __device__ __forceinline__ void store_floats(const Values& values, const Matrix& matrix,
                                               int column) const {
    const int lane = threadIdx.x % kWarp, columns = out_.n - column;
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const int row = tile_.row + lane / 4 + 8 * h;
      float2* const to =
          reinterpret_cast<float2*>(matrix.at<float>(tile_.entry, row, column)) + lane % 4;
#pragma unroll
      for (int j = 0; j < 8; ++j) {
        if (row < out_.m && 8 * j < columns)
          to[4 * j] = {values[4 * j + 2 * h], values[4 * j + 2 * h + 1]};
      }
    }
  }

  __device__ __forceinline__ void store_halves(const Values& values, const CUtensorMap& map,
                                               int column) {
    const int lane = threadIdx.x % kWarp, row = lane % kWarpRows;
    Staging& staging = staging_[stores_++ % kStagings];
    cute::tma_store_wait<kStagings - 1>();
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 4; ++i) {  // 16 columns at a time, swizzled as TMA expects
      const float* const v = values + 8 * i;
      uint4& to = staging.chunk[row][(2 * i + lane / kWarpRows) ^ (row % 8)];
      cute::SM90_U32x4_STSM_N::copy(Element<T>::pack(v[0], v[1]), Element<T>::pack(v[2], v[3]),
                                    Element<T>::pack(v[4], v[5]), Element<T>::pack(v[6], v[7]),
                                    reinterpret_cast<cute::uint128_t&>(to));
    }
    cute::tma_store_fence();
    __syncwarp();
    if (lane == 0) tma_store(map, &staging, {column, tile_.row, tile_.entry});
  }

  const Epilogue& out_;
  const EpilogueMaps& maps_;
  Staging* const staging_;
  float2* const biases_;  // zeros if there is no bias
  const int consumer_;
  Position tile_;     // this warp's rows of it
  float2 bias_ = {};  // two columns' bits. To convert them early would be to wait for the load.
  unsigned stores_ = 0;
};

}  // namespace jaxkern::sm90
