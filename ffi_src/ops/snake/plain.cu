// The plain Snake, its tangent and its cotangent. Memory bounds them.
//
// A thread takes a column of vectors down a chunk of time, so it loads its parameters once. A
// vector is four channels or, in channels-first data, 16 bytes of time steps; or one element if
// misaligned.
#include "jaxkern/divisor.h"
#include "jaxkern/vector.h"
#include "ops/snake/sums.cuh"

namespace jaxkern {
namespace {

constexpr int kThreads = kMaxSummingThreads;
// Narrow blocks are tall, so they have fewer partial sums, but must keep to whole cache lines.
constexpr int kLineColumns = 16, kMaxColumns = 64, kMaxHeight = 128;
constexpr int kBatch = 4;  // loads that are in flight together

// Short chunks spread more evenly. The cotangent's must repay its sums, and fill a slot.
template <Pass kPass, class T>
constexpr int kStepsPerThread =
    kPass == Pass::kCotangent ? SnakeArgs::kLeastChunkBytes / sizeof(T) / (kThreads / kMaxColumns)
                              : 2 * kBatch;

// The signal as [outer, steps, columns] vectors. A block is [z, y × kStepsPerThread, x] of them.
struct Columns {
  int64_t steps, columns;
  Divisor<uint32_t> slices, chunks;
};

// kRows is the number of rows in a vector: kWidth, or 1. An addend has a kernel of its own, because
// its registers would slow the cotangents that have none.
template <Pass kPass, class T, int kWidth, int kRows, bool kHasAddend>
__global__ void __launch_bounds__(kThreads)
    snake_kernel(const __grid_constant__ SnakeArgs args, const __grid_constant__ Columns shape) {
  using Elements = Vector<T, kWidth>;
  const auto [rest, slice] = shape.slices.divide(blockIdx.x);
  const auto [group, chunk] = shape.chunks.divide(rest);
  const int64_t entry = int64_t{group} * blockDim.z + threadIdx.z,
                column = int64_t{slice} * blockDim.x + threadIdx.x;
  const bool has_row = entry < args.rows.outer && column < shape.columns;
  const int64_t row = has_row ? (entry * shape.columns + column) * kRows : 0;
  const int64_t first = int64_t{chunk} * blockDim.y * kStepsPerThread<kPass, T> + threadIdx.y;
  const int left =
      has_row ? std::min<int64_t>(shape.steps - first, blockDim.y * kStepsPerThread<kPass, T>) : 0;
  const int64_t stride = blockDim.y * shape.columns * kWidth;

  SnakeActivation<kPass, T, float> activations[kRows];
#pragma unroll
  for (int r = 0; r < kRows; ++r) activations[r].k = load_coefficients<kPass>(args, row + r);

  const bool has_derivative = kPass == Pass::kCotangent || args.derivative;
  const T* const derivatives = static_cast<const T*>(has_derivative ? args.derivative : args.x);
  int64_t at = ((entry * shape.steps + first) * shape.columns + column) * kWidth;
#pragma unroll 1
  for (int step = 0; step < left; step += kBatch * blockDim.y, at += kBatch * stride) {
    // No load is under a condition, where it would be unpacked before the next one starts.
    Elements x[kBatch], derivative[kBatch] = {}, addend[kBatch] = {};
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int64_t from = at + (step + i * int(blockDim.y) < left ? i * stride : 0);
      x[i] = Elements::load(static_cast<const T*>(args.x) + from);
      if (kPass != Pass::kForward) derivative[i] = Elements::load(derivatives + from);
      if (kHasAddend) addend[i] = Elements::load(static_cast<const T*>(args.addend) + from);
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (step + i * int(blockDim.y) >= left) continue;
#pragma unroll
      for (int j = 0; j < kWidth; ++j) {
        const float y =
            activations[j % kRows](float(x[i][j]), has_derivative ? float(derivative[i][j]) : 0);
        x[i][j] = T(kHasAddend ? y + float(addend[i][j]) : y);
      }
      if (args.out) x[i].store(static_cast<T*>(args.out) + at + i * stride);
    }
  }

#pragma unroll
  for (int r = 0; r < kRows; ++r) {
    if (kPass != Pass::kCotangent || !args.partial_sums) break;
    if (r > 0) __syncthreads();
    store_block_sums(args, has_row, row + r, chunk, shape.chunks.value(), activations[r].sums);
  }
}

template <Pass kPass, class T, int kWidth, int kRows>
void launch_columns(cudaStream_t stream, const SnakeArgs& args) {
  const int64_t steps = args.rows.length * kRows / kWidth, columns = args.rows.inner / kRows;
  const int64_t slices = ceil_div(columns, columns % kLineColumns ? kMaxColumns : kLineColumns);
  const int x = ceil_div(columns, slices),
            y = clamp(ceil_div(steps, kBatch), 1, std::min(kThreads / x, kMaxHeight));
  const int z = std::min(kThreads / (x * y), 64);  // blockDim.z's limit
  const int64_t chunks = std::max<int64_t>(ceil_div(steps, y * kStepsPerThread<kPass, T>), 1);
  args.require_slots(chunks);
  const auto kernel = args.addend ? snake_kernel<kPass, T, kWidth, kRows, kPass == Pass::kCotangent>
                                  : snake_kernel<kPass, T, kWidth, kRows, false>;
  launch(kernel, {ceil_div(args.rows.outer, z) * chunks * slices, dim3(x, y, z)}, stream, args,
         Columns{steps, columns, Divisor<uint32_t>(slices), Divisor<uint32_t>(chunks)});
  finish_parameter_cotangents(stream, args, chunks);
}

}  // namespace

void snake(Executor stream, const SnakeArgs& args) {
  if (args.rows.outer * args.rows.inner == 0) return;
  dispatch_pass(args.pass, [&]<Pass kPass>() {
    dispatch_float(args.dtype, [&]<class T>() {
      const bool along_time = args.rows.inner == 1;
      const int64_t run = along_time ? args.rows.length : args.rows.inner;
      constexpr int kSteps = Vector<T>::kSize;
      const int width = along_time ? kSteps : 4;
      const int unit = widest_unit(args.x, args.derivative, args.addend, args.out, run * sizeof(T));
      if (unit < width * sizeof(T)) return launch_columns<kPass, T, 1, 1>(stream, args);
      (along_time ? launch_columns<kPass, T, kSteps, 1> : launch_columns<kPass, T, 4, 4>)(stream,
                                                                                          args);
    });
  });
}

}  // namespace jaxkern
