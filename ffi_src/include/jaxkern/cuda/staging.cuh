// A block's copies between a signal and shared memory, 16 bytes at a time wherever they can be.
#pragma once

#include <cuda_pipeline_primitives.h>

#include "jaxkern/cuda/launch.cuh"

namespace jaxkern {

// `height` lines of `width` elements, from element `offset` of a signal on. Lines are `stride`
// elements apart in the signal and `pitch` apart in shared memory. There, element `offset` must
// have the same position modulo 16 bytes as in the signal.
struct Patch {
  int64_t offset, stride;
  int width, height, pitch;

  static constexpr int kMaxWidth = 64;  // of lines that are not contiguous
};

struct BlockRank {
  unsigned thread, threads;
};

// Calls `copy(offset in the signal, offset in shared memory, Unit{})` for this thread's share of
// the patch, where Unit is uint4 or T. The block must have a thread for each element of a line, and
// at least 16, unless the lines are contiguous.
template <int kElementsTogether, class T, class Copy>
__device__ __forceinline__ void for_each_unit(const T* signal, Patch patch, BlockRank rank,
                                              Copy copy) {
  constexpr int kVector = sizeof(uint4) / sizeof(T);
  const bool aligned = reinterpret_cast<uintptr_t>(signal) % sizeof(uint4) == 0;

  const auto copy_span = [&]<class Unit>(Unit unit, int begin, int end) {
    constexpr int kSize = sizeof(Unit) / sizeof(T);
#pragma unroll 1
    for (int i = begin + rank.thread * kSize; i < end; i += rank.threads * kSize) {
      copy(patch.offset + i, i, unit);
    }
  };
  const auto copy_lines = [&]<class Unit>(Unit unit) {
    constexpr int kSize = sizeof(Unit) / sizeof(T);
    // Threads to a line: enough for the widest in vectors, and at least one line's worth in all.
    const unsigned across = kSize > 1 ? Patch::kMaxWidth / kSize : patch.width;
    const int lines = rank.threads / across, line = rank.thread / across;
    const int column = (rank.thread - line * across) * kSize;
    if (line >= lines || column >= patch.width) return;
    int64_t at = patch.offset + line * patch.stride + column;
    constexpr int kTogether = kSize == 1 ? kElementsTogether : 1;
#pragma unroll kTogether
    for (int i = line * patch.pitch + column; i < patch.height * patch.pitch;
         i += lines * patch.pitch, at += lines * patch.stride) {
      copy(at, i, unit);
    }
  };

  if (patch.stride == patch.width) {
    const int size = patch.width * patch.height;
    const int begin = aligned ? min(size, int(-patch.offset & (kVector - 1))) : size;
    const int end = size - (size - begin) % kVector;
    copy_span(uint4{}, begin, end);
    copy_span(T{}, 0, begin);
    copy_span(T{}, end, size);
  } else if (aligned && (patch.offset | patch.stride | patch.width | patch.pitch) % kVector == 0) {
    copy_lines(uint4{});
  } else {
    copy_lines(T{});
  }
}

// Starts the copy. `wait_for_staging` finishes it. Two bytes cannot be copied asynchronously, so
// where lines are not aligned, a kernel with registers to spare should ask for kLoads at a time.
template <int kLoads = 1, class T>
__device__ __forceinline__ void stage_in(T* shared, const T* signal, Patch patch, BlockRank rank) {
  for_each_unit<kLoads>(signal, patch, rank, [&]<class Unit>(int64_t from, int to, Unit) {
    if constexpr (sizeof(Unit) >= 4) {
      __pipeline_memcpy_async(shared + to, signal + from, sizeof(Unit));
    } else {
      shared[to] = signal[from];
    }
  });
}

__device__ __forceinline__ void wait_for_staging() {
  __pipeline_commit();
  __pipeline_wait_prior(0);
  __syncthreads();
}

template <class T>
__device__ __forceinline__ void stage_out(T* signal, const T* shared, Patch patch, BlockRank rank) {
  for_each_unit<1>(signal, patch, rank, [&]<class Unit>(int64_t to, int from, Unit) {
    *reinterpret_cast<Unit*>(signal + to) = *reinterpret_cast<const Unit*>(shared + from);
  });
}

}  // namespace jaxkern
