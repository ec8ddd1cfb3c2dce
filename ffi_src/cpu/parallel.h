// How every CPU kernel runs: in ranges on XLA's thread pool, compiled for each instruction set.
#pragma once

#include "common/platform.h"

namespace jaxkern {

inline constexpr int kLanes = 8;
using Lanes [[gnu::vector_size(kLanes * sizeof(float))]] = float;

// Calls `body(begin, end)` on ranges that cover [0, count), and returns when all have run. `cost`
// is roughly the cycles that one item takes: cheap work stays on the calling thread.
void for_each_range(const ThreadPool& pool, int64_t count, int64_t cost,
                    const std::function<void(int64_t, int64_t)>& body);

// `flatten` inlines all that `body` calls, so all of it is compiled for the wrapper's target.
template <class Body>
[[gnu::flatten]] void run_baseline(const Body& body, int64_t begin, int64_t end) {
  for (int64_t item = begin; item < end; ++item) body(item);
}

#ifdef __x86_64__
bool use_avx2();

template <class Body>
[[gnu::flatten, gnu::target("avx2,fma")]] void run_avx2(const Body& body, int64_t begin,
                                                        int64_t end) {
  for (int64_t item = begin; item < end; ++item) body(item);
}
#endif

// Calls `body(item)` for each item in [0, count), with the best instructions that this CPU has.
template <class Body>
void parallel_for(const ThreadPool& pool, int64_t count, int64_t cost, const Body& body) {
  for_each_range(pool, count, cost, [&](int64_t begin, int64_t end) {
#ifdef __x86_64__
    if (use_avx2()) return run_avx2(body, begin, end);
#endif
    run_baseline(body, begin, end);
  });
}

}  // namespace jaxkern
