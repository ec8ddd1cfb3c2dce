// Split-K, for products with too few tiles to fill the GPU. The product's kernel sums each stretch
// of K into the workspace. A second kernel adds the stretches in order and runs the epilogue, so
// the bits never vary. A thread takes 4 columns, mostly from the L2 cache.
#pragma once

#include "common/matmul.h"
#include "cuda/launch.cuh"
#include "cuda/vector.cuh"

namespace jaxkern::hopper {

// The same product with no epilogue, and only z: [stretches × batch, m, n] for each side.
inline MatmulArgs into_partial_sums(MatmulArgs args) {
  const int64_t pitch = args.sides() * args.n;
  for (int side = 0; side < args.sides(); ++side) {
    args.z[side] = {&args.workspace[side * args.n], pitch, args.m * pitch};
    args.bias[side] = {};
  }
  args.y = {};
  args.float_result = true;
  return args;
}

template <class T, class Result>
__global__ void add_stretches_kernel(const __grid_constant__ MatmulArgs args, int stretches) {
  using Quad = Vector<float>;
  const int64_t quad = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  const int64_t line = quad / (args.n / 4), column = quad % (args.n / 4) * 4;
  const int64_t entry = line / args.m, row = line % args.m, pitch = args.sides() * args.n;
  if (entry >= args.batch) return;

  const auto store = [&](const Quad& values, const Matrix& matrix) {
    Vector<Result, 4> rounded;
#pragma unroll
    for (int i = 0; i < 4; ++i) rounded[i] = Result(values[i]);
    rounded.store(matrix.at<Result>(entry, row, column));
  };
  const auto sum = [&](int side) {
    const float* from = args.workspace.data() + line * pitch + side * args.n + column;
    Quad z{};
#pragma unroll 4
    for (int stretch = 0; stretch < stretches; ++stretch, from += args.batch * args.m * pitch) {
      const Quad part = Quad::load(from);
#pragma unroll
      for (int i = 0; i < 4; ++i) z[i] += part[i];
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) z[i] += args.load_bias<T>(side, entry, column + i);
    if (args.z[side].data) store(z, args.z[side]);
    return z;
  };

  const Quad value = args.gated ? sum(0) : Quad{1, 1, 1, 1};
  Quad y = sum(args.gated);
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    dispatch_activation(args.activation, [&](auto f) { y[i] = f(y[i]).value; });
    y[i] *= value[i];
  }
  store(y, args.y);
}

template <class T>
void add_stretches(Executor stream, const MatmulArgs& args, int stretches) {
  constexpr int kThreads = 256;
  launch(args.float_result ? add_stretches_kernel<T, float> : add_stretches_kernel<T, T>,
         {ceil_div(args.batch * args.m * args.n / 4, kThreads), kThreads}, stream, args, stretches);
}

}  // namespace jaxkern::hopper
