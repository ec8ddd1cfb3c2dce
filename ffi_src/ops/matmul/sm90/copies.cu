// Copies all operands in one launch, at the speed of memory. A thread takes 4 rows by 4 steps of
// the sum, which it can transpose in registers, and a block takes one line of 128 rows.
#include "jaxkern/cuda/launch.cuh"
#include "jaxkern/divisor.h"
#include "ops/matmul/sm90/copies.h"
#include "sm90/tf32.cuh"

namespace jaxkern::sm90 {
namespace {

using Quad = Vector<float>;
constexpr int kDepth = kLineElements<float>, kBlockRows = 128;
constexpr int kThreads = kDepth / 4 * kBlockRows / 4;

// Which blocks make which copy.
struct Blocks {
  unsigned first[3];
  Divisor<uint32_t> down[3], lines;
};

__global__ void __launch_bounds__(kThreads)
    copy_kernel(const __grid_constant__ Copies copies, const __grid_constant__ Blocks blocks) {
  int index = copies.count - 1;
  while (blockIdx.x < blocks.first[index]) --index;
  const Copy& copy = copies.each[index];
  const auto [block_row, line] = blocks.lines.divide(blockIdx.x - blocks.first[index]);
  const auto [entry, in_entry] = blocks.down[index].divide(block_row);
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
      const Tf32Parts parts = split_tf32(copy.transposes ? loaded[j][i] : loaded[i][j]);
      high[j] = parts.high, low[j] = parts.low;
    }
    float* const to = copy.to.at<float>(entry, row + i, line * copies.parts * kDepth + in_line);
    high.store(to);
    if (copies.parts == 2) low.store(to + kDepth);
  }
}

}  // namespace

void launch_copies(Executor stream, const Copies& copies) {
  Blocks blocks{.lines = Divisor<uint32_t>(ceil_div(copies.k, kDepth))};
  int64_t count = 0;
  for (int i = 0; i < copies.count; ++i) {
    const int64_t down = ceil_div(copies.each[i].rows, kBlockRows);
    blocks.first[i] = count, blocks.down[i] = Divisor<uint32_t>(down);
    count += copies.each[i].entries * down * blocks.lines.value();
  }
  launch(copy_kernel, {count, kThreads}, stream, copies, blocks);
}

}  // namespace jaxkern::sm90
