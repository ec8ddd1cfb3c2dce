// Split-K, for results with too few tiles to fill the GPU. The main kernel sums each split into the
// workspace. A second kernel adds the splits in order and runs the epilogue, so the bits never
// vary. A thread of it takes 4 columns, mostly from the L2 cache.
#pragma once

#include "jaxkern/cuda/launch.cuh"
#include "jaxkern/epilogue.h"
#include "jaxkern/workspace.h"

namespace jaxkern::sm90 {

// The main kernel's epilogue. It only saves z, as [splits × batch, m, sides × n].
inline Epilogue into_partial_sums(Epilogue out, int splits, Workspace& workspace) {
  const int64_t pitch = out.sides() * out.n;
  float* const sums = workspace.take<float>(splits * out.batch * out.m * pitch);
  for (int side = 0; side < out.sides(); ++side) {
    out.z[side] = {sums + side * out.n, pitch, out.m * pitch};
    out.bias[side] = {};
  }
  out.y = out.residuals[0] = {};
  out.residual_count = 0;
  out.float_result = true;
  return out;
}

template <class T>
__global__ void reduce_splits_kernel(Matrix partial_sums, int splits,
                                     const __grid_constant__ Epilogue out) {
  using Quad = Vector<float>;
  const int64_t quad = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  const int64_t line = quad / (out.n / 4), column = quad % (out.n / 4) * 4;
  const int64_t entry = line / out.m, row = line % out.m;
  if (entry >= out.batch) return;

  const auto sum = [&](int side) {
    const float* from = partial_sums.at<float>(0, line, side * out.n + column);
    Quad total{};
#pragma unroll 4
    for (int split = 0; split < splits; ++split, from += out.batch * partial_sums.batch_stride) {
      const Quad part = Quad::load(from);
#pragma unroll
      for (int i = 0; i < 4; ++i) total[i] += part[i];
    }
    return total;
  };
  FourColumns<T>::finish(out, entry, row, column, sum(0), out.gated() ? sum(1) : Quad{});
}

// `partial_sums` is the first z of `into_partial_sums`, and `out` the epilogue that it stood in
// for.
template <class T>
void reduce_splits(cudaStream_t stream, const Matrix& partial_sums, int splits,
                   const Epilogue& out) {
  constexpr int kThreads = 256;
  launch(reduce_splits_kernel<T>, {ceil_div(out.batch * out.m * out.n / 4, kThreads), kThreads},
         stream, partial_sums, splits, out);
}

}  // namespace jaxkern::sm90
