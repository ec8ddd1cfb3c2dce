// TMA, the engine that copies boxes between a batch of matrices and shared memory.
#pragma once

#include <cutlass/arch/barrier.h>

#include <cute/arch/copy_sm90_tma.hpp>

#include "jaxkern/cuda/launch.cuh"
#include "jaxkern/matrix.h"
#include "sm90/box.h"
#include "sm90/element.cuh"

namespace jaxkern::sm90 {

// Through the runtime, so that the library loads on machines with no driver to link to.
inline auto* tensor_map_encoder() {
  static void* const function = [] {
    void* address = nullptr;
#if CUDART_VERSION >= 12050
    check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &address, 12000,
                                           cudaEnableDefault));
#else
    check(cudaGetDriverEntryPoint("cuTensorMapEncodeTiled", &address, cudaEnableDefault));
#endif
    if (!address) check(cudaErrorCallRequiresNewerDriver);
    return address;
  }();
  return reinterpret_cast<decltype(cuTensorMapEncodeTiled)*>(function);
}

// A copy by this map moves `box_lines` lines of kLineBytes. Outside the matrix, loads give zeros
// and stores do nothing.
//
// With several `box_entries`, it moves those lines of each, interleaved: the first line of every
// entry, then the second. A corner's line and entry then change places.
template <class T>
CUtensorMap make_tensor_map(const Matrix& matrix, int64_t batch, int64_t lines, int64_t columns,
                            unsigned box_lines, unsigned box_entries = 1) {
  cuuint64_t sizes[] = {cuuint64_t(columns), cuuint64_t(lines),
                        cuuint64_t(matrix.batch_stride ? batch : 1)};
  cuuint64_t strides[] = {sizeof(T) * cuuint64_t(matrix.pitch),
                          sizeof(T) * cuuint64_t(std::max(matrix.batch_stride, matrix.pitch))};
  cuuint32_t box[] = {kLineElements<T>, box_lines, box_entries}, steps[] = {1, 1, 1};
  // A miss fetches 256 bytes, unless that would be mostly another block's, as it is for long lines
  // that straddle those of the cache.
  const bool straddles = strides[0] > 256 && strides[0] % kLineBytes;
  if (box_entries > 1) {
    std::swap(sizes[1], sizes[2]), std::swap(strides[0], strides[1]), std::swap(box[1], box[2]);
  }
  CUtensorMap map;
  const CUresult status = tensor_map_encoder()(
      &map, Element<T>::kTma, 3, matrix.data, sizes, strides, box, steps,
      CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
      straddles ? CU_TENSOR_MAP_L2_PROMOTION_L2_128B : CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
      CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS)
    throw std::runtime_error("cuTensorMapEncodeTiled failed with " + std::to_string(status));
  return map;
}

// Where a box starts. It may be outside the matrix.
struct Corner {
  int column, line, entry;
};

// Counts the bytes that have landed.
using LoadBarrier = cutlass::arch::ClusterTransactionBarrier;

inline constexpr auto kEvictNormally = uint64_t(cute::TMA::CacheHintSm90::EVICT_NORMAL);

__device__ __forceinline__ void tma_load(const CUtensorMap& map, LoadBarrier& landed, void* to,
                                         Corner from) {
  cute::SM90_TMA_LOAD_3D::copy(&map, reinterpret_cast<uint64_t*>(&landed), kEvictNormally, to,
                               from.column, from.line, from.entry);
}

// To the same place in each of the cluster's `blocks`, and counted by the same barrier in each.
__device__ __forceinline__ void tma_multicast(const CUtensorMap& map, LoadBarrier& landed, void* to,
                                              Corner from, int blocks) {
  cute::SM90_TMA_LOAD_MULTICAST_3D::copy(&map, reinterpret_cast<uint64_t*>(&landed),
                                         (1 << blocks) - 1, kEvictNormally, to, from.column,
                                         from.line, from.entry);
}

// Into the L2 cache alone.
__device__ __forceinline__ void tma_prefetch(const CUtensorMap& map, Corner from) {
  cute::SM90_TMA_LOAD_3D::PREFETCH::copy(&map, from.column, from.line, from.entry);
}

// Bytes that are contiguous need no map. Their count and their addresses are multiples of 16.
__device__ __forceinline__ void bulk_load(LoadBarrier& landed, void* to, const void* from,
                                          int bytes) {
  cute::SM90_BULK_COPY_G2S::copy(from, reinterpret_cast<uint64_t*>(&landed), to, bytes);
}

// `cute::tma_store_wait` tells when `from` may be written again.
__device__ __forceinline__ void tma_store(const CUtensorMap& map, const void* from, Corner to) {
  cute::SM90_TMA_STORE_3D::copy(&map, from, to.column, to.line, to.entry);
  cute::tma_store_arrive();
}

}  // namespace jaxkern::sm90
