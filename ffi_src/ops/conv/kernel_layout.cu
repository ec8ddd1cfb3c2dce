// A move is the transpose of a matrix, whose lines then change places. If it swaps, that matrix is
// [outer, inner × taps], and otherwise [outer × inner, taps].
//
// A block passes one tile through shared memory, which holds it with the taps last. Both of its
// copies move 16 bytes at a time where the sizes allow. Memory bounds them.
#include "jaxkern/cuda/launch.cuh"
#include "jaxkern/divisor.h"
#include "jaxkern/dtype.h"
#include "jaxkern/vector.h"
#include "ops/conv/kernel_layout.h"

namespace jaxkern {
namespace {

constexpr int kThreads = 256, kChunksEach = 4, kTileChunks = kThreads * kChunksEach;
constexpr int kTileRows = 64;   // of a matrix that is wider than a tile
constexpr int kMostMoves = 96;  // in one launch

struct Transpose {
  void *taps_last, *taps_first;
  int rows, columns, line_pitch;  // the last is the lines from one tap to the next
  int tile_rows;
  Divisor<uint32_t> taps, tile_columns, across;
};

struct Parameters {
  unsigned first_blocks[kMostMoves];
  Transpose transposes[kMostMoves];
};

// kWidth elements move together: 16 bytes, or one.
template <class T, int kWidth, bool kToTapsFirst>
__global__ void __launch_bounds__(kThreads) move_taps_kernel(const __grid_constant__ Parameters p) {
  using Chunk = Vector<T, kWidth>;
  __shared__ Chunk tile[kTileChunks];
  int index = 0;
#pragma unroll
  for (int step = 64; step > 0; step /= 2) {
    if (index + step < kMostMoves && p.first_blocks[index + step] <= blockIdx.x) index += step;
  }
  const Transpose& t = p.transposes[index];
  const auto [down, across] = t.across.divide(blockIdx.x - p.first_blocks[index]);
  const int pitch = t.tile_columns.value(), first_row = down * t.tile_rows,
            first_column = across * pitch;
  const int rows = min(t.rows - first_row, t.tile_rows),
            columns = min(t.columns - first_column, pitch);

  // Threads that read down a column would otherwise meet in one bank.
  const bool swizzles = pitch % (8 * kWidth) == 0;
  const auto chunk_at = [&](int chunk, int row) -> Chunk& {
    return tile[chunk ^ (swizzles ? row / kWidth % 8 : 0)];
  };

  // Each calls `f(chunk in memory, ...)` for this thread's chunks of one side.
  const auto for_each_last = [&](auto f) {
#pragma unroll
    for (int i = 0; i < kChunksEach; ++i) {
      const int chunk = i * kThreads + threadIdx.x;
      const auto [row, column] = t.tile_columns.divide(chunk * kWidth);
      if (row >= rows || column >= columns) continue;
      T* const at = static_cast<T*>(t.taps_last) + int64_t{first_row + row} * t.columns +
                    first_column + column;
      f(i, *reinterpret_cast<Chunk*>(at), chunk_at(chunk, row));
    }
  };
  const auto for_each_first = [&](auto f) {
#pragma unroll
    for (int i = 0; i < kChunksEach; ++i) {
      const int chunk = i * kThreads + threadIdx.x;  // 8 in a row go down a column
      const auto [band, column] = t.tile_columns.divide(chunk / 8);
      const int row = (band * 8 + chunk % 8) * kWidth;
      if (row >= rows || column >= columns) continue;
      const auto [inner, tap] = t.taps.divide(first_column + column);
      T* const at = static_cast<T*>(t.taps_first) + (int64_t{tap} * t.line_pitch + inner) * t.rows +
                    first_row + row;
      f(i, *reinterpret_cast<Chunk*>(at), [&, column = column](int j) -> T& {
        const unsigned element = (row + j) * pitch + column;
        return chunk_at(element / kWidth, row)[element % kWidth];
      });
    }
  };

  Chunk held[kChunksEach];  // so that all the loads are in flight together
  if constexpr (kToTapsFirst) {
    for_each_last([&](int i, const Chunk& from, Chunk&) { held[i] = from; });
    for_each_last([&](int i, Chunk&, Chunk& to) { to = held[i]; });
    __syncthreads();
    for_each_first([&](int i, Chunk& to, auto element) {
#pragma unroll
      for (int j = 0; j < kWidth; ++j) held[i][j] = element(j);
      to = held[i];
    });
  } else {
    for_each_first([&](int i, const Chunk& from, auto) { held[i] = from; });
    for_each_first([&](int i, Chunk&, auto element) {
#pragma unroll
      for (int j = 0; j < kWidth; ++j) element(j) = held[i][j];
    });
    __syncthreads();
    for_each_last([&](int, Chunk& to, const Chunk& from) { to = from; });
  }
}

int64_t count_rows(const KernelMove& move) { return move.outer * (move.swaps ? 1 : move.inner); }

// A narrow matrix's tile has whole rows, which are contiguous.
template <int kWidth>
Transpose plan_transpose(const KernelMove& move) {
  constexpr int kElements = kTileChunks * kWidth, kBand = 8 * kWidth;
  const int64_t rows = count_rows(move), columns = move.size() / rows;
  const int tile_columns = std::min<int64_t>(columns, kElements / kTileRows);
  return {move.taps_last,
          move.taps_first,
          int(rows),
          int(columns),
          int(columns / move.taps),
          kElements / tile_columns / kBand * kBand,
          Divisor<uint32_t>(move.taps),
          Divisor<uint32_t>(tile_columns),
          Divisor<uint32_t>(ceil_div(columns, tile_columns))};
}

bool moves_chunks(const KernelMove& move, int element_bytes) {
  const int64_t rows = count_rows(move), row_bytes = move.size() / rows * element_bytes;
  const bool is_narrow = row_bytes <= kTileChunks * 16 / kTileRows;
  return widest_unit(move.taps_last, move.taps_first, rows * element_bytes,
                     is_narrow ? 0 : row_bytes) == 16;
}

template <class T, int kWidth>
void launch_moves(Executor stream, const KernelMoves& all) {
  Parameters p;
  int64_t blocks = 0;
  int count = 0;
  const auto flush = [&] {
    std::fill(p.first_blocks + count, p.first_blocks + kMostMoves, UINT32_MAX);
    launch(
        all.to_taps_first ? move_taps_kernel<T, kWidth, true> : move_taps_kernel<T, kWidth, false>,
        {blocks, kThreads}, stream, p);
    blocks = count = 0;
  };
  for (const KernelMove& move : all.moves) {
    if (move.size() == 0 || moves_chunks(move, sizeof(T)) != (kWidth > 1)) continue;
    const Transpose& t = p.transposes[count] = plan_transpose<kWidth>(move);
    p.first_blocks[count] = blocks;
    blocks += ceil_div(int64_t{t.rows}, t.tile_rows) * t.across.value();
    if (++count == kMostMoves) flush();
  }
  flush();
}

}  // namespace

void move_taps(Executor stream, const KernelMoves& all) {
  const auto run = [&]<class T>() {
    launch_moves<T, Vector<T>::kSize>(stream, all);
    launch_moves<T, 1>(stream, all);
  };
  all.element_bytes == 2 ? run.operator()<uint16_t>() : run.operator()<uint32_t>();
}

}  // namespace jaxkern
