// How the Snake kernels add up the parameters' cotangents, always in the same order: first within a
// block, whose threads along y share a row, and then over the row's blocks.
#pragma once

#include "jaxkern/cuda/launch.cuh"
#include "ops/snake/activation.h"

namespace jaxkern {

inline constexpr unsigned kSumRadix = 16, kMaxSummingThreads = kSumRadix * kSumRadix;

// One thread calls this for number `chunk` of a row's `chunks`.
__device__ __forceinline__ void store_chunk_sums(const SnakeArgs& args, int64_t row, unsigned chunk,
                                                 unsigned chunks, ParameterSums<float> sums) {
  if (chunks == 1) return store_parameter_cotangents(args, row, sums);
  args.partial_sums[row * args.slots + chunk] = sums;
}

// Every thread of the block calls this. The block has that chunk of each of its rows.
__device__ __forceinline__ void store_block_sums(const SnakeArgs& args, bool has_row, int64_t row,
                                                 unsigned chunk, unsigned chunks,
                                                 ParameterSums<float> sums) {
  __shared__ ParameterSums<float> all[kMaxSummingThreads];
  const unsigned thread = threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z);
#pragma unroll
  for (unsigned stride = 1; stride <= kSumRadix && stride < blockDim.y; stride *= kSumRadix) {
    if (threadIdx.y % stride == 0) all[thread] = sums;
    __syncthreads();
    if (threadIdx.y % (stride * kSumRadix) != 0) continue;
#pragma unroll
    for (unsigned y = stride; y < stride * kSumRadix; y += stride) {
      if (threadIdx.y + y >= blockDim.y) continue;
      sums.alpha += all[thread + y * blockDim.x].alpha;
      sums.beta += all[thread + y * blockDim.x].beta;
    }
  }
  if (has_row && threadIdx.y == 0) store_chunk_sums(args, row, chunk, chunks, sums);
}

// Launches the sum over blocks, if there is one to do.
void finish_parameter_cotangents(cudaStream_t, const SnakeArgs&, unsigned chunks);

}  // namespace jaxkern
