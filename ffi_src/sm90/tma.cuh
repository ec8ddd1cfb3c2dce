// Describes a batch of matrices to TMA, the copy engine.
#pragma once

#include <cuda.h>

#include "cuda/hopper/tiles.h"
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

// Coordinates are (column, line, batch entry), and a copy moves `box_lines` lines of kLineBytes.
// Outside the matrix, loads give zeros and stores do nothing.
inline CUtensorMap make_tensor_map(CUtensorMapDataType type, const Matrix& matrix, int64_t batch,
                                   int64_t lines, int64_t columns, unsigned box_lines) {
  const unsigned bytes = type == CU_TENSOR_MAP_DATA_TYPE_UINT16 ? 2 : 4;
  const cuuint64_t sizes[] = {cuuint64_t(columns), cuuint64_t(lines),
                              cuuint64_t(matrix.batch_stride ? batch : 1)};
  const cuuint64_t strides[] = {bytes * cuuint64_t(matrix.pitch),
                                bytes * cuuint64_t(std::max(matrix.batch_stride, matrix.pitch))};
  const cuuint32_t box[] = {kLineBytes / bytes, box_lines, 1}, steps[] = {1, 1, 1};
  CUtensorMap map;
  const CUresult status =
      tensor_map_encoder()(&map, type, 3, matrix.data, sizes, strides, box, steps,
                           CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                           CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS)
    throw std::runtime_error("cuTensorMapEncodeTiled failed with " + std::to_string(status));
  return map;
}

}  // namespace jaxkern::hopper
