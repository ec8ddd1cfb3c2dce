// Gather and scatter-add on the CPU.
#include "ops/gather/gather.h"

#include <algorithm>
#include <vector>

#include "jaxkern/cpu/parallel.h"

namespace jaxkern {
namespace {

constexpr int64_t kBatch = 256;

// Calls `f(line, args.source(line))` over a range. It finds a batch of sources first, which takes
// one set of divisions and leaves a loop so short that its cache misses overlap.
template <class F>
void for_each_line(const GatherArgs& args, int64_t line, int64_t end, F f) {
  const Indices indices = args.indices;
  const auto [table_step, index_step] = args.walk.stride(0);
  const int64_t run = args.walk.size(0), stride = args.stride;
  while (line < end) {
    auto [base, index] = args.walk[line];
    const int count = std::min({end - line, run - line % run, kBatch});
    int64_t sources[kBatch];
    for (int i = 0; i < count; ++i, base += table_step, index += index_step) {
      const int64_t position = indices[index];
      sources[i] = position < 0 ? -1 : base + position * stride;
    }
    for (int i = 0; i < count; ++i) f(line + i, sources[i]);
    line += count;
  }
}

}  // namespace

void gather(Executor pool, const GatherArgs& args, Bits128 fill) {
  dispatch_unit(size_of(args.dtype), [&]<class Unit>() {
    using Bytes = std::array<char, sizeof(Unit)>;  // complex numbers are aligned to half their size
    Bytes missing;
    memcpy(&missing, &fill, sizeof(missing));
    const auto pick = [missing, width = args.width, picks = static_cast<Bytes*>(args.picks),
                       table = static_cast<const Bytes*>(args.table)](int64_t line,
                                                                      int64_t source) {
      if (source < 0) {
        std::fill_n(picks + line * width, width, missing);
      } else if (width == 1) {
        picks[line] = table[source];
      } else {
        std::copy_n(table + source * width, width, picks + line * width);
      }
    };
    for_each_range(pool, args.walk.count(), 5 + args.width,
                   [&](int64_t begin, int64_t end) { for_each_line(args, begin, end, pick); });
  });
}

// A task sums one part's lines in order, into floats.
void scatter_add(Executor pool, const GatherArgs& args, Workspace) {
  dispatch_float(args.dtype, [&]<class T>() {
    const int64_t parts = args.independent_parts(), width = args.width;
    if (args.table_lines() == 0) return;
    const int64_t lines = args.walk.count() / parts, size = args.table_lines() / parts * width;
    std::vector<float> wide(std::is_same_v<T, float> ? 0 : parts * size);
    float* const sums = wide.empty() ? static_cast<float*>(args.table) : wide.data();
    parallel_for(pool, parts, lines * (20 + width) + size, [&](int64_t part) {
      vectorised([&] {
        std::fill_n(sums + part * size, size, 0.0f);
        for_each_line(args, part * lines, (part + 1) * lines, [&](int64_t line, int64_t source) {
          if (source < 0) return;
          const T* const update = static_cast<const T*>(args.picks) + line * width;
          if (width == 1) return void(sums[source] += float(*update));
          for (int64_t i = 0; i < width; ++i) sums[source * width + i] += float(update[i]);
        });
        if (wide.empty()) return;
        for (int64_t i = part * size; i < (part + 1) * size; ++i)
          static_cast<T*>(args.table)[i] = T(sums[i]);
      });
    });
  });
}

}  // namespace jaxkern
