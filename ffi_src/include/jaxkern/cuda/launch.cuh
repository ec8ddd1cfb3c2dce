// The one way to launch a kernel, and to report what CUDA says about it.
#pragma once

#include <cuda_runtime.h>

#include <limits>
#include <string>

#include "jaxkern/abi.h"
#include "jaxkern/error.h"
#include "jaxkern/portable.h"

namespace jaxkern {

inline constexpr int kWarp = 32;
inline constexpr unsigned kWholeWarp = 0xffffffff;

inline void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // so that the next call does not report it again
  std::string message = cudaGetErrorString(status);
  if (status == cudaErrorInsufficientDriver || status == cudaErrorUnsupportedPtxVersion ||
      status == cudaErrorCallRequiresNewerDriver) {
    message += ". " JAXKERN_LIBRARY " was built with " JAXKERN_CUDA
               ", which is too new for this NVIDIA driver. Update the driver, or reinstall it"
               " with an nvcc on the PATH that is no newer than the CUDA version in nvidia-smi";
  } else if (status == cudaErrorNoKernelImageForDevice) {
    message += ". " JAXKERN_LIBRARY " was built with " JAXKERN_CUDA
               ". It needs compute capability 8.0 or later. If this GPU has that, reinstall it"
               " with the GPU in JAXKERN_CUDA_ARCHITECTURES";
  }
  throw std::runtime_error(message);
}

// Of the current device, which may differ from call to call.
inline int device_attribute(cudaDeviceAttr attribute) {
  int device, value;
  check(cudaGetDevice(&device));
  check(cudaDeviceGetAttribute(&value, attribute, device));
  return value;
}

// Blocks lie along x, because the other two dimensions end at 65,535.
struct Grid {
  int64_t blocks;
  dim3 threads;
  size_t shared_bytes = 0;
  unsigned cluster = 1;  // the blocks in each. More than one needs Hopper or later.
  unsigned copies = 1;   // of all the blocks, along y
};

template <class... Parameters, class... Arguments>
void launch(void (*kernel)(Parameters...), Grid grid, cudaStream_t stream,
            const Arguments&... arguments) {
  if (grid.blocks == 0) return;
  require(grid.blocks <= std::numeric_limits<int>::max(), "too large: ", grid.blocks, " blocks");
  if (grid.shared_bytes > 32 << 10) {
    // The limit is kept per device, so it is raised on every launch. It goes to the device's most,
    // since threads that launch different sizes would otherwise lower it under each other.
    const int most = device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
    cudaFuncAttributes attributes;
    check(cudaFuncGetAttributes(&attributes, kernel));
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               most - int(attributes.sharedSizeBytes)));
  }
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(grid.blocks, grid.copies);
  config.blockDim = grid.threads;
  config.dynamicSmemBytes = grid.shared_bytes;
  config.stream = stream;
  cudaLaunchAttribute cluster{.id = cudaLaunchAttributeClusterDimension};
  cluster.val.clusterDim = {grid.cluster, 1, 1};
  config.attrs = &cluster, config.numAttrs = grid.cluster > 1;
  check(cudaLaunchKernelEx(&config, kernel, arguments...));
}

}  // namespace jaxkern
