// Gather and scatter-add on the CPU.
#include "common/gather.h"

#include <algorithm>
#include <vector>

#include "cpu/parallel.h"

namespace jaxkern {

void gather(Executor pool, const GatherArgs& args, Bits128 fill) {
  dispatch_unit(size_of(args.dtype), [&]<class Unit>() {
    using Bytes = std::array<char, sizeof(Unit)>;  // complex numbers are aligned to half their size
    Bytes missing;
    memcpy(&missing, &fill, sizeof(missing));
    parallel_for(pool, args.walk.count(), 20 + args.width, [&](int64_t line) {
      Bytes* const to = static_cast<Bytes*>(args.picks) + line * args.width;
      const Bytes* const table = static_cast<const Bytes*>(args.table);
      if (const int64_t source = args.source(line); source < 0) {
        std::fill_n(to, args.width, missing);
      } else if (args.width == 1) {
        *to = table[source];
      } else {
        std::copy_n(table + source * args.width, args.width, to);
      }
    });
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
        for (int64_t line = part * lines; line < (part + 1) * lines; ++line) {
          const int64_t source = args.source(line);
          if (source < 0) continue;
          const T* const update = static_cast<const T*>(args.picks) + line * width;
          for (int64_t i = 0; i < width; ++i) sums[source * width + i] += float(update[i]);
        }
        if (wide.empty()) return;
        for (int64_t i = part * size; i < (part + 1) * size; ++i)
          static_cast<T*>(args.table)[i] = T(sums[i]);
      });
    });
  });
}

}  // namespace jaxkern
