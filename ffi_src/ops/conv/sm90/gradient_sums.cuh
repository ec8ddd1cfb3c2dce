// How the sums of the weights' gradient leave the registers: for the result, or for the workspace,
// from which a second kernel adds them up.
#pragma once

#include "jaxkern/vector.h"
#include "ops/conv/sm90/gradient_part.cuh"
#include "sm90/element.cuh"

namespace jaxkern::sm90 {

inline constexpr int kConsumerThreads = kConsumers * kWarpgroup, kAddThreads = 256;

// Adds the tile `earlier`, if there is one, and writes the total to a tile of the workspace. There,
// each consumer's thread has quads of four sums, and the threads lie side by side. It leaves out
// box number `skipped`.
template <int kBoxes, int kCount>
__device__ __forceinline__ void set_aside(float (&sums)[kBoxes][kCount], const float* earlier,
                                          float* to, int skipped) {
  constexpr int kInFlight = 4;  // loads. More would spill registers.
  const int thread = threadIdx.x - kWarpgroup;
#pragma unroll
  for (int first = 0; first < kBoxes * kCount / 4; first += kInFlight) {
    if (4 * first / kCount == skipped) continue;
    float4 loaded[kInFlight] = {};
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (earlier)
        loaded[i] =
            reinterpret_cast<const float4*>(earlier)[(first + i) * kConsumerThreads + thread];
    }
#pragma unroll
    for (int i = 0, quad = first; i < kInFlight; ++i, ++quad) {
      float* const s = &sums[4 * quad / kCount][4 * quad % kCount];
      reinterpret_cast<float4*>(to)[quad * kConsumerThreads + thread] = {
          s[0] += loaded[i].x, s[1] += loaded[i].y, s[2] += loaded[i].z, s[3] += loaded[i].w};
    }
  }
}

// A consumer's thread has two rows of a box, this far apart. tf32_gradient.cuh shuffles float32's.
template <class T>
inline constexpr int kRowGap = std::is_same_v<T, float> ? 1 : 8;

// The first of those, and the first of the two columns that it has in each 8.
template <class T>
__device__ __forceinline__ int2 place_in_box(unsigned thread) {
  const unsigned lane = thread % kWarp, row = lane / 4 * (kRowGap<T> == 1 ? 2 : 1);
  return make_int2(thread / kWarp % kWarpgroupWarps * 16 + row, lane % 4 * 2);
}

// Lane i of each four gives its word j to lane j, as that one's word i.
__device__ __forceinline__ void transpose_in_fours(uint32_t (&words)[4]) {
#pragma unroll
  for (int bit = 1; bit <= 2; ++bit) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (i & bit) continue;
      const bool is_upper = threadIdx.x & bit;
      const uint32_t taken = __shfl_xor_sync(kWholeWarp, is_upper ? words[i] : words[i | bit], bit);
      words[i] = is_upper ? taken : words[i];
      words[i | bit] = is_upper ? words[i | bit] : taken;
    }
  }
}

// Every store fills whole sectors. For that, lanes trade their 16-bit results.
template <class T, int kCount>
__device__ __forceinline__ void store_box(const float (&sums)[kCount], const Destination& to,
                                          int pitch) {
  const auto [first_row, first_column] = place_in_box<T>(threadIdx.x);
#pragma unroll
  for (int h = 0; h < 2; ++h) {
    const int row = first_row + kRowGap<T> * h, columns = row < to.rows ? to.columns : 0;
    const float* const pairs = sums + 2 * h;  // 4 apart
    if (std::is_same_v<T, float> || to.is_float) {
      auto* const line = reinterpret_cast<float2*>(static_cast<float*>(to.data) +
                                                   int64_t{row} * pitch + first_column);
#pragma unroll
      for (int j = 0; j < kCount / 4; ++j) {
        if (8 * j < columns) line[4 * j] = {pairs[4 * j], pairs[4 * j + 1]};
      }
    } else if constexpr (!std::is_same_v<T, float>) {
      auto* const line = reinterpret_cast<uint4*>(static_cast<T*>(to.data) + int64_t{row} * pitch +
                                                  4 * first_column);
#pragma unroll
      for (int j = 0; j < kCount / 4; j += 4) {
        uint32_t words[4];
#pragma unroll
        for (int i = 0; i < 4; ++i)
          words[i] = Element<T>::pack(pairs[4 * (j + i)], pairs[4 * (j + i) + 1]);
        transpose_in_fours(words);
        if (8 * j + 4 * first_column < columns) line[j] = {words[0], words[1], words[2], words[3]};
      }
    }
  }
}

// A column of the block adds up one quad, mostly from the L2 cache. Each row takes some of the
// parts.
template <class T, class Tile>
__global__ void __launch_bounds__(kAddThreads)
    add_parts_kernel(const __grid_constant__ GradientParameters p) {
  using Quad = Vector<float>;
  constexpr int kQuads = Part<Tile>::kSums / 4, kAcross = Tile::kColumns / 8;
  const int index = blockIdx.x * blockDim.x + threadIdx.x;
  const int thread = index % kConsumerThreads, quad = index % kQuads / kConsumerThreads;
  const Part<Tile> part(p.plan, p.plan.whole + index / kQuads);
  const Destination to =
      part.template destination<T>(p, thread / kWarpgroup * Tile::kBoxes + quad / kAcross);
  const int row = place_in_box<T>(thread).x,
            column = place_in_box<T>(thread).y + quad % kAcross * 8;
  const bool is_wanted = row < to.rows && column < to.columns;

  Quad total{};
  const auto add = [&](const Quad& sums) {
#pragma unroll
    for (int i = 0; i < 4; ++i) total[i] += sums[i];
  };
  const int splits = is_wanted ? p.plan.splits : 0;
#pragma unroll 8
  for (int split = threadIdx.y; split < splits; split += blockDim.y) {
    add(Quad::load(p.partial_sums + 4 * (split * p.plan.rest * kQuads + index)));
  }
  __shared__ Quad totals[kAddThreads];
  totals[threadIdx.y * blockDim.x + threadIdx.x] = total;
  __syncthreads();
  if (!is_wanted || threadIdx.y > 0) return;
  for (int y = 1; y < blockDim.y; ++y) add(totals[y * blockDim.x + threadIdx.x]);
#pragma unroll
  for (int h = 0; h < 2; ++h) {
    if (row + kRowGap<T> * h >= to.rows) return;
    const int64_t pair = (int64_t{row + kRowGap<T> * h} * p.outputs + column) / 2;
    if (to.is_float) {
      static_cast<float2*>(to.data)[pair] = {total[2 * h], total[2 * h + 1]};
    } else if constexpr (!std::is_same_v<T, float>) {
      static_cast<uint32_t*>(to.data)[pair] = Element<T>::pack(total[2 * h], total[2 * h + 1]);
    }
  }
}

}  // namespace jaxkern::sm90
