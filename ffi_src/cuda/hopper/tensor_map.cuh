// Describes a batch of 16-bit matrices to TMA, the copy engine.
#pragma once

#include <cuda.h>

#include "common/matmul.h"
#include "cuda/hopper/tiles.cuh"
#include "cuda/launch.cuh"

namespace jaxkern::hopper {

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

// Coordinates are (column, line, batch entry), and a copy moves `box_lines` lines of kBox columns.
// Outside the matrix, loads give zeros and stores do nothing.
inline CUtensorMap make_tensor_map(const Matrix& matrix, int64_t batch, int64_t lines,
                                   int64_t columns, unsigned box_lines) {
  const cuuint64_t sizes[] = {cuuint64_t(columns), cuuint64_t(lines),
                              cuuint64_t(matrix.batch_stride ? batch : 1)};
  const cuuint64_t strides[] = {2 * cuuint64_t(matrix.pitch),
                                2 * cuuint64_t(std::max(matrix.batch_stride, matrix.pitch))};
  const cuuint32_t box[] = {kBox, box_lines, 1}, steps[] = {1, 1, 1};
  CUtensorMap map;
  const CUresult status =
      tensor_map_encoder()(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 3, matrix.data, sizes, strides,
                           box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                           CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS)
    throw std::runtime_error("cuTensorMapEncodeTiled failed with " + std::to_string(status));
  return map;
}

}  // namespace jaxkern::hopper
