// Scatter-add of any lines, by sorting. The table is written once and never read.
//
//  1. Each line of updates gets its line of the table as a key, and a stable sort orders them.
//  2. Where 32 sorted lines in a row share a key, their sum is stored; then sums of 32 such sums,
//     and so on. However the indices collide, no thread then adds more than 62 terms of a level.
//  3. A thread finds the run of its line of the table, and adds it up from the largest pieces.
//
// Step 3 is bound by memory. The others take tens of microseconds for 100,000 lines.
#include <algorithm>
#include <cub/block/block_radix_sort.cuh>
#include <cub/device/device_radix_sort.cuh>

#include "jaxkern/cuda/comb.cuh"
#include "jaxkern/cuda/launch.cuh"
#include "jaxkern/vector.h"
#include "ops/gather/scatter_add.cuh"

namespace jaxkern {
namespace {

constexpr int kThreads = 256;
constexpr int kRadixBits = 5, kRadix = 1 << kRadixBits, kMaxLevels = 32 / kRadixBits;
constexpr int kLinesPerThread = 2;  // in step 3, whose chain of three loads needs the overlap

constexpr uint32_t kNoLine = UINT32_MAX;

struct Sorted {
  uint32_t count, table_lines, longest_run;
  const uint32_t *keys, *lines;
  // Where the run of every 2^group_bits-th line of the table starts. Narrow lines search from
  // there.
  uint32_t* starts;
  int group_bits;
  int64_t width;
  Divisor<uint64_t> threads;    // for each line
  float* sums[kMaxLevels + 1];  // [level][i] covers sorted lines from i << level * kRadixBits on
};

__device__ __forceinline__ int64_t global_thread() {
  return int64_t{blockIdx.x} * kThreads + threadIdx.x;
}

__device__ __forceinline__ uint32_t first_at_least(const uint32_t* keys, uint32_t begin,
                                                   uint32_t end, int64_t key) {
  while (begin < end) {
    const uint32_t middle = begin + (end - begin) / 2;
    keys[middle] < key ? begin = middle + 1 : end = middle;
  }
  return begin;
}

// The table's and the updates' lines in each independent part.
struct Part {
  uint32_t table_lines, lines;
};

// An update that is out of range keeps its place among the sorted ones as a zero for `fallback`.
__device__ __forceinline__ void key_line(const GatherArgs& args, int64_t index, uint32_t fallback,
                                         uint32_t& key, uint32_t& line) {
  const int64_t source = args.source(index);
  key = source < 0 ? fallback : source, line = source < 0 ? kNoLine : index;
}

__global__ void key_kernel(const __grid_constant__ GatherArgs args, uint32_t* keys,
                           uint32_t* lines) {
  const int64_t index = global_thread();
  if (index < args.walk.count()) key_line(args, index, 0, keys[index], lines[index]);
}

constexpr int kSortThreads = 1024, kPairsPerThread = 4;
constexpr int kMaxSmallParts = 512;  // with more, sorting all of them at once is quicker

// A block keys and sorts a small part, in a fraction of the time that CUB's six launches take.
__global__ void __launch_bounds__(kSortThreads)
    sort_part_kernel(const __grid_constant__ GatherArgs args, Part part, uint32_t* keys,
                     uint32_t* lines) {
  using Sort = cub::BlockRadixSort<uint32_t, kSortThreads, kPairsPerThread, uint32_t>;
  __shared__ Sort::TempStorage scratch;
  const uint32_t first = blockIdx.x * part.lines, base = blockIdx.x * part.table_lines;
  uint32_t key[kPairsPerThread], line[kPairsPerThread];
#pragma unroll
  for (int i = 0; i < kPairsPerThread; ++i) {
    const unsigned at = threadIdx.x * kPairsPerThread + i;
    key[i] = base + part.table_lines - 1,
    line[i] = kNoLine;  // padding, which a stable sort leaves last
    if (at < part.lines) key_line(args, first + at, base, key[i], line[i]);
    key[i] -= base;
  }
  Sort(scratch).SortBlockedToStriped(key, line, 0, 32 - __clz((part.table_lines - 1) | 1));
#pragma unroll
  for (int i = 0; i < kPairsPerThread; ++i) {
    const unsigned at = i * kSortThreads + threadIdx.x;
    if (at < part.lines) keys[first + at] = base + key[i], lines[first + at] = line[i];
  }
}

__global__ void start_kernel(const __grid_constant__ Sorted sorted, int64_t groups) {
  const int64_t group = global_thread();
  if (group > groups) return;
  const int64_t key = std::min<int64_t>(group << sorted.group_bits, sorted.table_lines);
  sorted.starts[group] = first_at_least(sorted.keys, 0, sorted.count, key);
}

// A thread's columns of a line: one vector of them. Where lines are not aligned, it is a `Comb`.
template <int kWidth>
struct Adjacent {
  static constexpr int kTeeth = kWidth;

  static int64_t threads_for(int64_t width) { return width / kWidth; }

  int64_t first;

  Adjacent() = default;
  __device__ __forceinline__ Adjacent(int64_t thread, int64_t) : first(thread * kWidth) {}

  template <class U>
  __device__ __forceinline__ Vector<U, kWidth> load(const U* line) const {
    return Vector<U, kWidth>::load(line + first);
  }

  template <class U>
  __device__ __forceinline__ void store(U* line, const Vector<U, kWidth>& values) const {
    values.store(line + first);
  }
};

template <class T, class Columns>
__device__ __forceinline__ Vector<T, Columns::kTeeth> load_update(const Sorted& sorted,
                                                                  const T* updates, uint32_t i,
                                                                  Columns columns) {
  const uint32_t line = sorted.lines[i];
  Vector<T, Columns::kTeeth> update = {};
  if (line != kNoLine) update = columns.load(updates + line * sorted.width);
  return update;
}

// A thread's sum of its columns.
template <class T, class Columns>
struct Accumulator {
  Columns columns;
  Vector<float, Columns::kTeeth> total = {};

  template <class U>
  __device__ __forceinline__ void add(const Vector<U, Columns::kTeeth>& term) {
#pragma unroll
    for (int i = 0; i < Columns::kTeeth; ++i) total[i] += float(term[i]);
  }

  // Adds entries [begin, end) of a level, where level 0 is the sorted updates.
  __device__ __forceinline__ void add(const Sorted& sorted, const T* updates, int level,
                                      uint32_t begin, uint32_t end) {
    constexpr int kTogether = std::is_same_v<Columns, Comb> ? 1 : 2;  // as registers allow
    if (level == 0) {
#pragma unroll(2 * kTogether)
      for (uint32_t i = begin; i < end; ++i) add(load_update(sorted, updates, i, columns));
    } else {
#pragma unroll kTogether
      for (uint32_t i = begin; i < end; ++i)
        add(columns.load(sorted.sums[level] + i * sorted.width));
    }
  }

  // Adds sorted lines [begin, end): at each level, the ragged ends that the next does not cover.
  __device__ __forceinline__ void add_run(const Sorted& sorted, const T* updates, uint32_t begin,
                                          uint32_t end) {
#pragma unroll 1
    for (int level = 0; begin < end; ++level) {
      const uint32_t first = ceil_div(uint64_t{begin}, kRadix), last = end / kRadix;
      add(sorted, updates, level, begin, first < last ? first * kRadix : end);
      if (first < last) add(sorted, updates, level, last * kRadix, end);
      begin = first, end = last;
    }
  }
};

template <class T, class Columns>
__global__ void __launch_bounds__(kThreads)
    level_kernel(const __grid_constant__ Sorted sorted, const T* updates, int level) {
  const auto [entry, thread] = sorted.threads.divide(global_thread());
  const int bits = level * kRadixBits;
  if (entry >= sorted.count >> bits) return;
  if (sorted.keys[entry << bits] != sorted.keys[((entry + 1) << bits) - 1]) return;
  Accumulator<T, Columns> sum{Columns(thread, sorted.width)};
  sum.add(sorted, updates, level - 1, entry * kRadix, (entry + 1) * kRadix);
  sum.columns.store(sorted.sums[level] + entry * sorted.width, sum.total);
}

template <class T, class Columns>
__global__ void __launch_bounds__(kThreads, 4)
    table_kernel(const __grid_constant__ Sorted sorted, const T* updates, T* table) {
  using Elements = Vector<T, Columns::kTeeth>;
  const int64_t first = int64_t{blockIdx.x} * (kThreads * kLinesPerThread) + threadIdx.x;
  const int64_t size = sorted.table_lines * sorted.threads.value();

  // Most runs have one line or none, so the first of each is fetched ahead.
  uint32_t line[kLinesPerThread], begin[kLinesPerThread], end[kLinesPerThread];
  Columns columns[kLinesPerThread];
  Elements head[kLinesPerThread] = {};
#pragma unroll
  for (int i = 0; i < kLinesPerThread; ++i) {
    const auto [number, thread] = sorted.threads.divide(std::min(first + i * kThreads, size - 1));
    line[i] = number, columns[i] = Columns(thread, sorted.width);
    begin[i] = sorted.starts[number >> sorted.group_bits];
    end[i] = sorted.starts[(number >> sorted.group_bits) + 1];
    if (sorted.group_bits > 0) {
      begin[i] = first_at_least(sorted.keys, begin[i], end[i], number);
      end[i] = first_at_least(sorted.keys, begin[i], end[i], number + 1);
    }
  }
#pragma unroll
  for (int i = 0; i < kLinesPerThread; ++i) {
    if (begin[i] < end[i]) head[i] = load_update(sorted, updates, begin[i], columns[i]);
  }
#pragma unroll
  for (int i = 0; i < kLinesPerThread; ++i) {
    Accumulator<T, Columns> sum{columns[i]};
    if (end[i] - begin[i] == 1) {
      sum.add(head[i]);
    } else {
      sum.add_run(sorted, updates, begin[i], end[i]);
    }
    Elements rounded;
#pragma unroll
    for (int j = 0; j < Columns::kTeeth; ++j) rounded[j] = T(sum.total[j]);
    if (first + i * kThreads >= size) continue;
    if constexpr (std::is_same_v<Columns, Comb>) {
      columns[i].store(table + line[i] * sorted.width, rounded);
    } else {  // the same place, found with fewer registers
      rounded.store(table + (first + i * kThreads) * Columns::kTeeth);
    }
  }
}

Grid grid_for(int64_t threads) { return {ceil_div(threads, kThreads), kThreads}; }

Sorted sort_lines(cudaStream_t stream, const GatherArgs& args, Workspace& workspace) {
  require(std::max(args.walk.count(), args.table_lines()) < UINT32_MAX, "too many lines to sort");
  Sorted sorted{};
  sorted.count = args.walk.count(), sorted.table_lines = args.table_lines(),
  sorted.width = args.width;

  const auto take = [&] { return workspace.take<uint32_t>(sorted.count); };
  cub::DoubleBuffer<uint32_t> keys{take(), take()}, lines{take(), take()};
  const int64_t parts = args.independent_parts();
  const Part part{uint32_t(sorted.table_lines / parts), uint32_t(sorted.count / parts)};
  sorted.longest_run = sorted.count;
  if (part.lines <= kSortThreads * kPairsPerThread && parts <= kMaxSmallParts) {
    sorted.longest_run = part.lines;
    launch(sort_part_kernel, {parts, kSortThreads}, stream, args, part, keys.Current(),
           lines.Current());
  } else {
    launch(key_kernel, grid_for(sorted.count), stream, args, keys.Current(), lines.Current());
    size_t bytes = 0;
    const auto sort = [&](void* scratch) {
      check(cub::DeviceRadixSort::SortPairs(scratch, bytes, keys, lines, sorted.count, 0,
                                            std::bit_width(sorted.table_lines), stream));
    };
    sort(nullptr);
    sort(workspace.take<char>(bytes));
  }
  sorted.keys = keys.Current(), sorted.lines = lines.Current();

  sorted.group_bits = args.width < kWarp ? 5 : 0;
  const int64_t groups = ceil_div(int64_t{sorted.table_lines}, 1 << sorted.group_bits);
  sorted.starts = workspace.take<uint32_t>(groups + 1);
  launch(start_kernel, grid_for(groups + 1), stream, sorted, groups);
  return sorted;
}

template <class T, class Columns>
void sum_lines(cudaStream_t stream, const GatherArgs& args, Sorted sorted, Workspace& workspace) {
  const int64_t threads = Columns::threads_for(args.width);
  const T* const updates = static_cast<const T*>(args.picks);
  sorted.threads = Divisor<uint64_t>(threads);
  for (int level = 1; int64_t{sorted.longest_run} >> level * kRadixBits; ++level) {
    const int64_t entries = sorted.count >> level * kRadixBits;
    sorted.sums[level] = workspace.take<float>(entries * args.width);
    launch(level_kernel<T, Columns>, grid_for(entries * threads), stream, sorted, updates, level);
  }
  launch(table_kernel<T, Columns>,
         grid_for(ceil_div(sorted.table_lines * threads, kLinesPerThread)), stream, sorted, updates,
         static_cast<T*>(args.table));
}

}  // namespace

void scatter_add_by_sorting(Executor stream, const GatherArgs& args, Workspace workspace) {
  dispatch_float(args.dtype, [&]<class T>() {
    const Sorted sorted = sort_lines(stream, args, workspace);
    const bool aligned = widest_unit(args.table, args.picks, args.width * sizeof(T)) == 16;
    const auto sum = aligned                   ? sum_lines<T, Adjacent<Vector<T>::kSize>>
                     : Comb::suits(args.width) ? sum_lines<T, Comb>
                                               : sum_lines<T, Adjacent<1>>;
    sum(stream, args, sorted, workspace);
  });
}

}  // namespace jaxkern
