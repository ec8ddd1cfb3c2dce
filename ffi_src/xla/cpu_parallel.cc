#include "jaxkern/cpu/parallel.h"

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <memory>
#include <string_view>

#include "jaxkern/portable.h"

namespace jaxkern {
namespace {

constexpr int64_t kCyclesPerRange = 100'000;  // well above the cost of waking a thread
constexpr int64_t kRangesPerThread = 8;       // evens out threads that start late

struct Progress {
  std::atomic<int64_t> claimed{0}, finished{0};
};

}  // namespace

void for_each_range(const ThreadPool& pool, int64_t count, int64_t cost,
                    const std::function<void(int64_t, int64_t)>& body) {
  const int64_t threads = std::max<int64_t>(pool.threads, 1);
  const int64_t size = std::max(ceil_div(kCyclesPerRange, std::max<int64_t>(cost, 1)),
                                ceil_div(count, threads * kRangesPerThread));
  const int64_t ranges = ceil_div(count, size);

  // The caller works too, and waits only for ranges that are already running, so a pool that is
  // busy with other handlers cannot deadlock. A helper that starts late touches only `progress`.
  const auto progress = std::make_shared<Progress>();
  const auto work = [=, &body] {
    for (int64_t range; (range = progress->claimed++) < ranges;) {
      body(range * size, std::min(count, (range + 1) * size));
      if (++progress->finished == ranges) progress->finished.notify_one();
    }
  };
  for (int64_t helper = 1; helper < std::min(threads, ranges); ++helper) pool.schedule(work);
  work();
  for (int64_t seen; (seen = progress->finished) < ranges;) progress->finished.wait(seen);
}

#ifdef __x86_64__
bool use_avx2() {
  static const bool use = [] {
    const char* choice = std::getenv("JAXKERN_CPU_ISA");
    const bool baseline = choice && std::string_view(choice) == "baseline";
    return !baseline && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  }();
  return use;
}
#endif

}  // namespace jaxkern
