#include "ops/snake/sums.cuh"

namespace jaxkern {
namespace {

constexpr int kRowsPerBlock = 4;
constexpr int kBatch = 8;  // loads that are in flight together. A long row waits for little else.

// A warp adds up one row's partial sums.
__global__ void finish_kernel(const __grid_constant__ SnakeArgs args, unsigned chunks) {
  const int64_t row = int64_t{blockIdx.x} * kRowsPerBlock + threadIdx.y;
  if (row >= args.rows.outer * args.rows.inner) return;
  ParameterSums<float> sums{};
  for (unsigned first = threadIdx.x; first < chunks; first += kBatch * kWarp) {
    const ParameterSums<float>* const slots = args.partial_sums + row * args.slots + first;
    ParameterSums<float> parts[kBatch] = {};
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (first + i * kWarp < chunks) parts[i] = slots[i * kWarp];
    }
#pragma unroll
    for (const auto [alpha, beta] : parts) sums.alpha += alpha, sums.beta += beta;
  }
  for (int distance = kWarp / 2; distance > 0; distance /= 2) {
    sums.alpha += __shfl_xor_sync(kWholeWarp, sums.alpha, distance);
    sums.beta += __shfl_xor_sync(kWholeWarp, sums.beta, distance);
  }
  if (threadIdx.x == 0) store_parameter_cotangents(args, row, sums);
}

}  // namespace

void finish_parameter_cotangents(cudaStream_t stream, const SnakeArgs& args, unsigned chunks) {
  if (!args.partial_sums || chunks == 1) return;
  const int64_t blocks = ceil_div(args.rows.outer * args.rows.inner, kRowsPerBlock);
  launch(finish_kernel, {blocks, dim3(kWarp, kRowsPerBlock)}, stream, args, chunks);
}

}  // namespace jaxkern
