// How CPU kernels run: in ranges on XLA's thread pool, with hot loops built for each instruction
// set.
#pragma once

#include "jaxkern/platform.h"

namespace jaxkern {

// Calls `body(begin, end)` on ranges that cover [0, count), and returns when all have run. `cost`
// is roughly the cycles that one item takes: cheap work stays on the calling thread.
void for_each_range(const ThreadPool& pool, int64_t count, int64_t cost,
                    const std::function<void(int64_t, int64_t)>& body);

template <class Body>
void parallel_for(const ThreadPool& pool, int64_t count, int64_t cost, const Body& body) {
  for_each_range(pool, count, cost, [&](int64_t begin, int64_t end) {
    for (int64_t item = begin; item < end; ++item) body(item);
  });
}

// `flatten` inlines all that `body` calls, so all of it is compiled for the wrapper's target.
template <class Body>
[[gnu::flatten, gnu::noinline]] void run_baseline(Body body) {
  body();
}

#ifdef __x86_64__
bool use_avx2();

template <class Body>
[[gnu::flatten, gnu::target("avx2,fma")]] void run_avx2(Body body) {
  body();
}
#endif

// Calls `body` compiled for the best instructions that this CPU has.
template <class Body>
void vectorised(const Body& body) {
#ifdef __x86_64__
  if (use_avx2()) return run_avx2(body);
#endif
  run_baseline(body);
}

}  // namespace jaxkern
