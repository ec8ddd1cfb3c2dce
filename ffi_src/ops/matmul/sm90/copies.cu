// Copies all operands in one launch, at the speed of memory. A thread takes 4 rows by 4 steps of
// the sum, which it can transpose in registers, and a block takes one line of 128 rows.
#include "common/divisor.h"
#include "cuda/hopper/tf32.cuh"
#include "cuda/hopper/tiles.h"
#include "cuda/launch.cuh"
#include "cuda/vector.cuh"

namespace jaxkern::hopper {
namespace {

using Quad = Vector<float>;
constexpr int kDepth = kLineBytes / sizeof(float), kBlockRows = 128;
constexpr int kThreads = kDepth / 4 * kBlockRows / 4;

struct Copy {
  Matrix from, to;
  int rows;
  bool transposes;
  Divisor<uint32_t> blocks_down;
  unsigned first_block;
};

struct Copies {
  Copy each[3];
  int count, k, parts;
  Divisor<uint32_t> lines;
};

__device__ __forceinline__ float to_tf32(float x, bool to_nearest) {
  constexpr uint32_t kDropped = (1 << 13) - 1;
  const uint32_t half = to_nearest ? kDropped / 2 + 1 : 0;
  return isnan(x) ? NAN : bit_cast<float>((bit_cast<uint32_t>(x) + half) & ~kDropped);
}

__global__ void __launch_bounds__(kThreads) copy_kernel(const __grid_constant__ Copies copies) {
  int index = copies.count - 1;
  while (blockIdx.x < copies.each[index].first_block) --index;
  const Copy& copy = copies.each[index];
  const auto [block_row, line] = copies.lines.divide(blockIdx.x - copy.first_block);
  const auto [entry, in_entry] = copy.blocks_down.divide(block_row);
  const int row = in_entry * kBlockRows + threadIdx.x / (kDepth / 4) * 4;
  const int in_line = threadIdx.x % (kDepth / 4) * 4, k = line * kDepth + in_line;

  Quad loaded[4] = {};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (!copy.transposes && row + i < copy.rows && k < copies.k) {
      loaded[i] = Quad::load(copy.from.at<float>(entry, row + i, k));
    } else if (copy.transposes && row < copy.rows && k + i < copies.k) {
      loaded[i] = Quad::load(copy.from.at<float>(entry, k + i, row));
    }
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (row + i >= copy.rows) break;
    Quad high, low;
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const float x = copy.transposes ? loaded[j][i] : loaded[i][j];
      const bool to_nearest = fabsf(x) < 0x1.ffcp127f;  // the largest must not round to infinity
      high[j] = to_tf32(x, to_nearest);
      low[j] = to_tf32((x - high[j]) * kLowScale, to_nearest);
    }
    float* const to = copy.to.at<float>(entry, row + i, line * copies.parts * kDepth + in_line);
    high.store(to);
    if (copies.parts == 2) low.store(to + kDepth);
  }
}

int parts(const MatmulArgs& args) { return args.highest_precision ? 2 : 1; }

int64_t copy_pitch(const MatmulArgs& args) { return round_up(args.k, kDepth) * parts(args); }

// Calls `f(matrix, entries, rows, transposes)` on each operand that must be copied.
template <class Args, class F>
void for_each_copy(Args& args, F f) {
  const auto visit = [&](auto& matrix, int64_t rows, bool transposes) {
    if (args.dtype != DType::kFloat32 || !(transposes || args.highest_precision)) return;
    f(matrix, matrix.batch_stride ? args.batch : 1, rows, transposes);
  };
  visit(args.a, args.m, args.a_transposed);
  for (int side = 0; side < args.sides(); ++side) visit(args.b[side], args.n, !args.b_transposed);
}

}  // namespace

int64_t floats_to_copy(const MatmulArgs& args) {
  int64_t lines = 0;
  for_each_copy(args, [&](auto&, int64_t entries, int64_t rows, bool) { lines += entries * rows; });
  return lines * copy_pitch(args);
}

MatmulArgs copy_operands(Executor stream, MatmulArgs args) {
  const int64_t lines = ceil_div(args.k, kDepth), pitch = copy_pitch(args);
  Copies copies{.k = int(args.k), .parts = parts(args), .lines = Divisor<uint32_t>(lines)};
  int64_t blocks = 0;
  for_each_copy(args, [&](Matrix& matrix, int64_t entries, int64_t rows, bool transposes) {
    const Matrix to{args.workspace.data(), pitch, entries > 1 ? rows * pitch : 0};
    const int64_t down = ceil_div(rows, kBlockRows);
    copies.each[copies.count++] = {
        matrix, to, int(rows), transposes, Divisor<uint32_t>(down), unsigned(blocks)};
    blocks += entries * down * lines;
    args.workspace = args.workspace.subspan(entries * rows * pitch);
    matrix = to;
  });
  if (copies.count == 0) return args;
  launch(copy_kernel, {blocks, kThreads}, stream, copies);
  args.a_transposed = false, args.b_transposed = true;
  if (args.highest_precision) args.k = pitch;
  return args;
}

}  // namespace jaxkern::hopper
