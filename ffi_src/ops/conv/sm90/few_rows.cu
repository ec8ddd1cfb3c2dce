// A 16-bit layer of one tap on a few rows, as in a stream's transformer.
//
// Latency bounds it, so it has no ring, no tensor map and no cluster: operands go straight from
// memory to the registers of `mma`. A block has a few columns and rows of y. Its warps share out
// the inputs, and add their sums in a fixed order. The weights are the product's left operand, so
// that eight rows fill it.
#include "jaxkern/cuda/launch.cuh"
#include "jaxkern/divisor.h"
#include "ops/conv/sm90/few_rows_plan.h"
#include "sm90/mma.cuh"

namespace jaxkern::sm90 {
namespace {

constexpr int kChunk = 32;    // inputs that a warp loads at once: eight for each lane of a quad
constexpr int kInFlight = 2;  // chunks

__device__ __forceinline__ void prefetch(const void* address) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(address));
}

// A lane's eight inputs, for its own pairs of columns and for its row of each eight. The order of
// the inputs does not matter to a sum, so each lane takes eight that are adjacent.
template <class T, int kPairs, int kOctets>
struct Chunk {
  Vector<uint32_t, kPairs> weights[8];
  Vector<uint32_t, 4> x[kOctets];

  __device__ __forceinline__ void multiply(float (&sums)[kPairs][kOctets][4]) const {
#pragma unroll
    for (int i = 0; i < 2 * kPairs; ++i) {
      const int pair = i / 2, half = i % 2;
      uint32_t a[4];  // two inputs of the first column, of the second, and then the next two
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const int input = 4 * half + j / 2 * 2;
        a[j] = __byte_perm(weights[input][pair], weights[input + 1][pair], j % 2 ? 0x7632 : 0x5410);
      }
#pragma unroll
      for (int octet = 0; octet < kOctets; ++octet) {
        mma<T>(sums[pair][octet], a, {x[octet][2 * half], x[octet][2 * half + 1]});
      }
    }
  }
};

template <class T, int kPairs, int kOctets, int kWarps>
__global__ void __launch_bounds__(kWarps* kWarp, 2)
    few_rows_kernel(const __grid_constant__ ConvArgs args, Divisor<uint32_t> steps,
                    Divisor<uint32_t> across) {
  constexpr int kColumns = 16 * kPairs, kRows = 8 * kOctets, kPitch = kColumns + 4;
  __shared__ alignas(16) float parts[kWarps][kRows][kPitch];
  const int warp = threadIdx.x / kWarp;
  const int quad = threadIdx.x % kWarp / 4, lane = threadIdx.x % 4;
  const auto [tile_row, tile_column] = across.divide(blockIdx.x);
  const int first_column = tile_column * kColumns, first_row = tile_row * kRows;
  const int rows = args.batch * args.y_steps, inputs = args.inputs, outputs = args.outputs;
  const Epilogue& out = args.out;

  // A thread finishes four columns of a row. What it adds to them is on its way during the sum.
  static_assert(kRows * kColumns / 4 <= kWarps * kWarp);
  const int own_row = threadIdx.x / (kColumns / 4), own_column = threadIdx.x % (kColumns / 4) * 4;
  const int column = first_column + own_column;
  const bool finishes = own_row < kRows && first_row + own_row < rows && column < outputs;
  const auto [own_entry, own_step] = steps.divide(first_row + own_row);
  if (finishes && out.bias[0].data && !out.bias_period) {
    prefetch(out.bias[0].at<char>(0, 0, column * (out.float_bias ? sizeof(float) : sizeof(T))));
  }
  if (finishes && out.residual_count) prefetch(out.residuals[0].at<T>(own_entry, own_step, column));

  // Rows and columns past the ends repeat the last ones, and are never stored.
  const T* x[kOctets];
#pragma unroll
  for (int octet = 0; octet < kOctets; ++octet) {
    const auto [entry, step] = steps.divide(min(first_row + 8 * octet + quad, rows - 1));
    x[octet] = args.x.at<const T>(entry, step, 0);
  }
  const T* const weights =
      args.weights.at<const T>(0, 0, min(first_column + 2 * kPairs * quad, outputs - 2 * kPairs));
  const int pitch = args.weights.pitch;

  float sums[kPairs][kOctets][4] = {};
#pragma unroll 1
  for (int start = warp * kChunk; start < inputs; start += kInFlight * kWarps * kChunk) {
    Chunk<T, kPairs, kOctets> chunks[kInFlight] = {};
#pragma unroll
    for (int n = 0; n < kInFlight; ++n) {
      const int input = start + n * kWarps * kChunk + 8 * lane;
      if (input >= inputs) continue;
      auto& chunk = chunks[n];
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        chunk.weights[i] = *reinterpret_cast<const Vector<uint32_t, kPairs>*>(
            weights + unsigned((input + i) * pitch));
      }
#pragma unroll
      for (int octet = 0; octet < kOctets; ++octet) {
        chunk.x[octet] = *reinterpret_cast<const Vector<uint32_t, 4>*>(x[octet] + input);
      }
    }
#pragma unroll
    for (const auto& chunk : chunks) chunk.multiply(sums);
  }

#pragma unroll
  for (int i = 0; i < kPairs * kOctets * 4; ++i) {
    const int pair = i / (kOctets * 4), octet = i / 4 % kOctets, j = i % 4;
    parts[warp][8 * octet + 2 * lane + j % 2][2 * (kPairs * quad + pair) + j / 2] =
        sums[pair][octet][j];
  }
  __syncthreads();
  if (!finishes) return;
  Vector<float, 4> total{};
#pragma unroll
  for (const auto& part : parts) {
    const auto four = total.load(&part[own_row][own_column]);
#pragma unroll
    for (int i = 0; i < 4; ++i) total[i] += four[i];
  }
  FourColumns<T, true>::finish(out, own_entry, own_step, column, total, total);
}

template <class T, int kTile>
void launch_tile(Executor stream, const ConvArgs& args) {
  constexpr FewRowsTile kShape = kFewRowsTiles[kTile];
  const int64_t across = ceil_div(args.outputs, kShape.columns);
  const int64_t down = ceil_div(args.batch * args.y_steps, kShape.rows);
  launch(few_rows_kernel<T, kShape.columns / 16, kShape.rows / 8, kShape.warps>,
         {across * down, kShape.warps * kWarp}, stream, args, Divisor<uint32_t>(args.y_steps),
         Divisor<uint32_t>(across));
}

}  // namespace

void launch_plan(Executor stream, const ConvArgs& args, const FewRowsPlan& plan) {
  const auto run = [&]<class T>() {
    (plan.tile ? launch_tile<T, 1> : launch_tile<T, 0>)(stream, args);
  };
  args.dtype == DType::kFloat16 ? run.operator()<Float16>() : run.operator()<BFloat16>();
}

}  // namespace jaxkern::sm90
