// Gather. All three kernels are bound by memory.
//
//   direct  A thread moves a few units of the picks, each as wide as the lines allow. Rows are read
//           in whole sectors. Single elements come through the L1 cache.
//   comb    For long lines that are not aligned to 16 bytes. A thread keeps to one line.
//   staged  For many single elements from one row of the table. Scattered reads take the cache a
//           cycle for each line they touch, so a block first copies the row to shared memory.
#include "jaxkern/cuda/comb.cuh"
#include "jaxkern/cuda/staging.cuh"
#include "ops/gather/gather.h"

namespace jaxkern {
namespace {

constexpr int kThreads = 256;
constexpr int kMaxStagedBytes = 64 << 10;

template <class Unit>
constexpr int kUnitsPerThread = sizeof(Unit) == 16 ? 2 : 4;

template <class Unit>
__device__ __forceinline__ Unit fill_unit(Bits128 fill) {
  if constexpr (sizeof(Unit) == sizeof(fill)) {
    return fill;
  } else {
    return fill.low;
  }
}

// `units` is the width of a line.
template <class Unit, class I>
__global__ void __launch_bounds__(kThreads)
    direct_kernel(const __grid_constant__ GatherArgs args, Divisor<uint64_t> units, Bits128 fill) {
  constexpr int kCount = kUnitsPerThread<Unit>;
  const int64_t first = int64_t{blockIdx.x} * (kThreads * kCount) + threadIdx.x;
  const int64_t size = args.walk.count() * units.value();

  // In three sweeps, so that all the loads of each are in flight together.
  I index[kCount];
  int64_t offset[kCount];
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const auto [line, column] = units.divide(std::min(first + i * kThreads, size - 1));
    const auto offsets = args.walk[line];
    offset[i] = offsets[0] * units.value() + column;
    index[i] = static_cast<const I*>(args.indices.data)[offsets[1]];
  }
  Unit unit[kCount];
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const int64_t position = args.indices.resolve(index[i]);
    unit[i] = fill_unit<Unit>(fill);
    if (position >= 0) {
      unit[i] =
          static_cast<const Unit*>(args.table)[offset[i] + position * args.stride * units.value()];
    }
  }
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if (first + i * kThreads < size) static_cast<Unit*>(args.picks)[first + i * kThreads] = unit[i];
  }
}

template <class Unit>
__global__ void __launch_bounds__(kThreads)
    comb_kernel(const __grid_constant__ GatherArgs args, Divisor<uint64_t> threads, int64_t units,
                Bits128 fill) {
  const auto [line, thread] = threads.divide(int64_t{blockIdx.x} * kThreads + threadIdx.x);
  if (line >= args.walk.count()) return;
  const int64_t source = args.source(line);
  const Unit* const from = source < 0 ? nullptr : static_cast<Unit*>(args.table) + source * units;
  Comb(thread, units)
      .copy(static_cast<Unit*>(args.picks) + line * units, from, fill_unit<Unit>(fill));
}

constexpr int kStagedPerThread = 16, kStagedPicks = kThreads * kStagedPerThread;

// A block makes up to kStagedPicks picks from one row; a row's picks take `pieces` blocks.
template <class T, class I>
__global__ void __launch_bounds__(kThreads)
    staged_kernel(const __grid_constant__ GatherArgs args, Divisor<uint32_t> pieces,
                  int64_t piece_size, Bits128 fill) {
  extern __shared__ uint4 shared[];
  const auto [row, piece] = pieces.divide(blockIdx.x);
  const int length = args.table_rows.length;
  const Patch patch{int64_t{row} * length, length, length, 1, length};
  T* const table = reinterpret_cast<T*>(shared) + patch.offset % (sizeof(uint4) / sizeof(T));
  stage_in(table, static_cast<const T*>(args.table), patch, {threadIdx.x, kThreads});

  const int64_t first = row * args.pick_rows.length + piece * piece_size + threadIdx.x;
  const I* indices = static_cast<const I*>(args.indices.data) + first;
  T* picks = static_cast<T*>(args.picks) + first;
  const int size = std::min(args.pick_rows.length - piece * piece_size, piece_size);
  for (int done = 0; done < size;
       done += kStagedPicks, indices += kStagedPicks, picks += kStagedPicks) {
    const int left = size - done - threadIdx.x;
    I index[kStagedPerThread];
#pragma unroll
    for (int i = 0; i < kStagedPerThread; ++i)
      index[i] = i * kThreads < left ? indices[i * kThreads] : 0;
    if (done == 0) wait_for_staging();
#pragma unroll
    for (int i = 0; i < kStagedPerThread; ++i) {
      const int position = index[i] < unsigned(length) ? index[i] : args.indices.resolve(index[i]);
      if (i * kThreads < left)
        picks[i * kThreads] = position < 0 ? fill_unit<T>(fill) : table[position];
    }
  }
}

bool should_stage(const GatherArgs& args) {
  const int64_t bytes = args.table_rows.length * size_of(args.dtype), picks = args.pick_rows.length;
  const bool scattered = bytes >= 1024 && picks >= kThreads;
  const bool reads_most_sectors = picks * 32 >= bytes;
  return !args.broadcasts && args.table_rows.inner == 1 && size_of(args.dtype) <= 4 &&
         bytes <= kMaxStagedBytes && scattered && reads_most_sectors;
}

template <class I>
void gather_with(cudaStream_t stream, const GatherArgs& args, Bits128 fill) {
  const int64_t line_bytes = args.width * size_of(args.dtype);
  const int unit = widest_unit(args.table, args.picks, line_bytes);
  require(unit >= size_of(args.dtype), "x is not aligned to its element size");
  dispatch_unit(unit, [&]<class Unit>() {
    if constexpr (sizeof(Unit) <= 4) {
      if (should_stage(args)) {
        // A piece is long enough to repay copying the row.
        const int64_t piece = round_up(args.table_rows.length, kStagedPicks);
        const Divisor<uint32_t> pieces(ceil_div(args.pick_rows.length, piece));
        const Grid grid{args.pick_rows.outer * pieces.value(), kThreads,
                        args.table_rows.length * sizeof(Unit) + sizeof(uint4)};
        return launch(staged_kernel<Unit, I>, grid, stream, args, pieces, piece, fill);
      }
    }
    const Divisor<uint64_t> units(line_bytes / unit);
    if constexpr (sizeof(Unit) < 16) {
      if (Comb::suits(units.value())) {
        const Divisor<uint64_t> threads(Comb::threads_for(units.value()));
        const int64_t blocks = ceil_div(args.walk.count() * threads.value(), kThreads);
        return launch(comb_kernel<Unit>, {blocks, kThreads}, stream, args, threads, units.value(),
                      fill);
      }
    }
    const int64_t blocks =
        ceil_div(args.walk.count() * units.value(), kThreads * kUnitsPerThread<Unit>);
    launch(direct_kernel<Unit, I>, {blocks, kThreads}, stream, args, units, fill);
  });
}

}  // namespace

void gather(Executor stream, const GatherArgs& args, Bits128 fill) {
  (args.indices.is_wide ? gather_with<uint64_t> : gather_with<uint32_t>)(stream, args, fill);
}

}  // namespace jaxkern
