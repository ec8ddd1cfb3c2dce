// The cotangents of a product's pre-activations and biases, in one pass that memory bounds.
//
// A block takes a chunk of rows. A thread keeps to one vector of columns, and sums its cotangents
// as it writes them. The block adds up its threads, and a second kernel the chunks, always in
// the same order.
#include "jaxkern/cuda/launch.cuh"
#include "jaxkern/vector.h"
#include "ops/matmul/biased_activation.h"

namespace jaxkern {
namespace {

constexpr int kThreads = 256;
constexpr int kBlocksPerMultiprocessor = 4;  // caps registers, so that enough loads are in flight

// The sum over the threads along y, for those at y = 0. Every thread of the block calls this.
template <int kCount>
__device__ __forceinline__ void sum_over_block_rows(float (&sums)[kCount]) {
  __shared__ float all[kCount][kThreads];
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kCount; ++i) all[i][threadIdx.y * blockDim.x + threadIdx.x] = sums[i];
  __syncthreads();
  if (threadIdx.y != 0) return;
  for (unsigned y = 1; y < blockDim.y; ++y) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) sums[i] += all[i][y * blockDim.x + threadIdx.x];
  }
}

template <class T, int kWidth, int kSides>
__global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor)
    cotangent_kernel(const __grid_constant__ BiasedActivationArgs args, unsigned blocks_across,
                     int chunk_rows) {
  using Elements = Vector<T, kWidth>;
  const unsigned slot = blockIdx.x / blocks_across, entry = slot / unsigned(args.chunks);
  const int64_t column = (int64_t{blockIdx.x % blocks_across} * blockDim.x + threadIdx.x) * kWidth;
  const int64_t first = int64_t{slot % unsigned(args.chunks)} * chunk_rows;
  const int rows = column < args.n ? clamp(args.m - first, 0, chunk_rows) : 0;

  float sums[kSides][kWidth] = {};
  for (int in_chunk = threadIdx.y; in_chunk < rows; in_chunk += blockDim.y) {
    const int64_t row = first + in_chunk;
    const Elements g = Elements::load(args.y_cotangent.at<T>(entry, row, column));
    Elements z[kSides];
#pragma unroll
    for (int s = 0; s < kSides; ++s) z[s] = Elements::load(args.z[s].at<T>(entry, row, column));
    dispatch_activation(args.nonlinearity.activation, [&]<class F>(F f) {
#pragma unroll
      for (int i = 0; i < kWidth; ++i) {
        std::array<float, kSides> cotangents;
        if constexpr (kSides == 2) {
          cotangents =
              args.nonlinearity.at(f, float(z[0][i]), float(z[1][i])).cotangents(float(g[i]));
        } else {
          cotangents = {float(g[i]) * f(float(z[0][i])).slope};
        }
#pragma unroll
        for (int s = 0; s < kSides; ++s) z[s][i] = T(cotangents[s]), sums[s][i] += cotangents[s];
      }
    });
#pragma unroll
    for (int s = 0; s < kSides; ++s) {
      if (args.z_cotangent[s].data) z[s].store(args.z_cotangent[s].at<T>(entry, row, column));
    }
  }

  if (!args.partial_sums) return;
#pragma unroll
  for (int s = 0; s < kSides; ++s) {
    sum_over_block_rows(sums[s]);
    if (threadIdx.y != 0 || column >= args.n) continue;
    float* const to = args.partial_sums + (int64_t{slot} * kSides + s) * args.n + column;
#pragma unroll
    for (int i = 0; i < kWidth; ++i) to[i] = sums[s][i];
  }
}

__global__ void __launch_bounds__(kThreads)
    finish_kernel(const __grid_constant__ BiasedActivationArgs args, unsigned blocks_across) {
  const int64_t entry = blockIdx.x / blocks_across, width = args.nonlinearity.sides() * args.n;
  const int64_t column = int64_t{blockIdx.x % blocks_across} * blockDim.x + threadIdx.x;
  float sum[1] = {};
#pragma unroll 8
  for (int chunk = threadIdx.y; chunk < (column < width ? args.chunks : 0); chunk += blockDim.y) {
    sum[0] += args.partial_sums[(entry * args.chunks + chunk) * width + column];
  }
  sum_over_block_rows(sum);
  const int side = column >= args.n;
  if (threadIdx.y == 0 && column < width && args.bias_cotangent[side].data) {
    *args.bias_cotangent[side].at<float>(entry, 0, column - side * args.n) = sum[0];
  }
}

template <class T, int kWidth>
void launch_cotangent(cudaStream_t stream, const BiasedActivationArgs& args) {
  const int64_t vectors = args.n / kWidth;
  const unsigned across = std::min<int64_t>(vectors, kWarp);
  const int64_t blocks_across = ceil_div(vectors, across);
  require(args.m / args.chunks < 1 << 30, "too few partial sums for ", args.m, " rows");
  launch(args.nonlinearity.gated ? cotangent_kernel<T, kWidth, 2> : cotangent_kernel<T, kWidth, 1>,
         {args.batch * args.chunks * blocks_across, {across, kThreads / across}}, stream, args,
         blocks_across, ceil_div(args.m, args.chunks));
}

}  // namespace

void biased_activation_cotangent(Executor stream, const BiasedActivationArgs& args) {
  if (args.n == 0) return;
  dispatch_float(args.dtype, [&]<class T>() {
    const bool aligned =
        widest_unit(args.n * sizeof(T), args.z[0].data, args.z[1].data, args.y_cotangent.data,
                    args.z_cotangent[0].data, args.z_cotangent[1].data) == 16;
    (aligned ? launch_cotangent<T, Vector<T>::kSize> : launch_cotangent<T, 1>)(stream, args);
  });
  if (!args.partial_sums) return;
  constexpr unsigned kSector = 8;  // columns for each block: few, so that there are many blocks
  const int64_t blocks_across = ceil_div(args.nonlinearity.sides() * args.n, kSector);
  launch(finish_kernel, {args.batch * blocks_across, {kSector, kThreads / kSector}}, stream, args,
         blocks_across);
}

}  // namespace jaxkern
