// The anti-aliased Snake on the CPU. A task takes kLanes rows over a stretch of time, copies them
// into float vectors with a row in each lane, and runs the stream on those. In either layout the
// copies cost about as much as the arithmetic.
#include <algorithm>

#include "common/snake_stream.h"
#include "cpu/parallel.h"

namespace jaxkern {
namespace {

constexpr int kLanes = 8;
using Lanes [[gnu::vector_size(kLanes * sizeof(float))]] = float;

constexpr int kStretch = 256;  // longer ones repeat less at their starts, but overflow the L1 cache
static_assert(kStretch * sizeof(Float16) >= SnakeArgs::kBytesPerSlot);

// Up to kLanes consecutive rows, and where their samples lie in a signal.
class RowGroup {
 public:
  RowGroup(Rows rows, int64_t first)
      : size(std::min<int64_t>(kLanes, rows.outer * rows.inner - first)), stride_(rows.inner) {
    for (int lane = 0; lane < kLanes; ++lane) {
      row[lane] = first + std::min(lane, size - 1);  // spare lanes repeat the last row
      start_[lane] = row[lane] / rows.inner * rows.length * rows.inner + row[lane] % rows.inner;
    }
    adjacent_ = size == kLanes && start_[kLanes - 1] - start_[0] == kLanes - 1;
  }

  // Calls `f(step, lane, offset in the signal)` for `steps` steps from `time`, in memory order.
  template <class F>
  void for_each(int64_t time, int steps, int lanes, F f) const {
    if (adjacent_) {
      for (int step = 0; step < steps; ++step) {
        const int64_t offset = start_[0] + (time + step) * stride_;
        for (int lane = 0; lane < kLanes; ++lane) f(step, lane, offset + lane);
      }
    } else {
      for (int lane = 0; lane < lanes; ++lane) {
        const int64_t offset = start_[lane] + time * stride_;
        for (int step = 0; step < steps; ++step) f(step, lane, offset + step * stride_);
      }
    }
  }

  int size;
  int64_t row[kLanes];

 private:
  int64_t stride_, start_[kLanes];
  bool adjacent_;
};

template <Pass kPass>
SnakeCoefficients<Lanes> load_lane_coefficients(const SnakeArgs& args, const RowGroup& group) {
  SnakeCoefficients<Lanes> k{};
  for (int lane = 0; lane < kLanes; ++lane) {
    const auto one = load_coefficients<kPass>(args, group.row[lane]);
    k.alpha[lane] = one.alpha, k.inverse_beta[lane] = one.inverse_beta;
    k.by_alpha[lane] = one.by_alpha, k.by_beta[lane] = one.by_beta;
  }
  return k;
}

template <Pass kPass>
void run_stretch(const SnakeArgs& args, const StreamFilters& filters, const RowGroup& group,
                 int64_t stretch) {
  const int64_t time = stretch * kStretch;
  const int left = std::min<int64_t>(args.rows.length - time, Place::kFar);
  const int steps = std::min(left, kStretch);
  const int before = time > 0 ? kReach : 0, loaded = std::min(left, steps + kReach);

  alignas(Lanes) float x[kReach + kStretch + kReach][kLanes], seed[std::size(x)][kLanes];
  const auto stage = [&](const void* signal, float (*tile)[kLanes]) {
    dispatch_float(args.dtype, [&]<class T>() {
      group.for_each(time - before, before + loaded, kLanes, [&](int step, int lane, int64_t at) {
        tile[kReach - before + step][lane] = float(static_cast<const T*>(signal)[at]);
      });
    });
  };
  stage(args.x, x);
  const bool seeded = kPass != Pass::kForward && args.seed;
  if (seeded) stage(args.seed, seed);
  const auto load = [&](int step) {
    const int i = kReach + std::min(step, loaded - 1);
    return Sample<Lanes>{bit_cast<Lanes>(x[i]), seeded ? bit_cast<Lanes>(seed[i]) : Lanes{}};
  };

  SnakeStream<kPass, float, Lanes> stream(filters, load_lane_coefficients<kPass>(args, group));
  stream.start({time > 0 ? Place::kFar : 0, left - 1}, load);
  const auto advance = [&](int step, int tail) {
    const Lanes out = stream.step(load(step + kReach), {Place::kFar, tail});
    memcpy(x[step], &out, sizeof(out));  // over an input that is no longer needed
  };
  int step = 0;
  for (; step < loaded - kReach; ++step) advance(step, Place::kFar);
  for (; step < steps; ++step) advance(step, left - 3 - step);

  if (args.out) {
    dispatch_float(args.dtype, [&]<class T>() {
      T* const out = static_cast<T*>(args.out);
      group.for_each(time, steps, group.size,
                     [&](int step, int lane, int64_t at) { out[at] = T(x[step][lane]); });
    });
  }
  if (kPass == Pass::kCotangent && args.partial_sums) {
    const auto [alpha, beta] = stream.sums();
    for (int lane = 0; lane < group.size; ++lane) {
      args.partial_sums[group.row[lane] * args.slots + stretch] = {alpha[lane], beta[lane]};
    }
  }
}

}  // namespace

void anti_alias_snake(Executor pool, const SnakeArgs& args, const SnakeFilters& taps) {
  const StreamFilters filters(taps);
  const int64_t rows = args.rows.outer * args.rows.inner, groups = ceil_div(rows, kLanes);
  const int64_t stretches = ceil_div(args.rows.length, kStretch);
  const int64_t cost = 50 * std::min<int64_t>(args.rows.length + kReach, kStretch);

  dispatch_pass(args.pass, [&]<Pass kPass>() {
    parallel_for(pool, groups * stretches, cost, [&](int64_t task) {
      // Consecutive tasks are neighbours in memory.
      const bool along_time = args.rows.inner == 1;
      const int64_t group = along_time ? task / stretches : task % groups;
      const int64_t stretch = along_time ? task % stretches : task / groups;
      vectorised(
          [&] { run_stretch<kPass>(args, filters, RowGroup(args.rows, group * kLanes), stretch); });
    });
  });

  if (!args.partial_sums) return;
  parallel_for(pool, rows, 50 + 4 * stretches, [&](int64_t row) {
    ParameterSums<double> total{};
    for (int64_t stretch = 0; stretch < stretches; ++stretch) {
      total.alpha += args.partial_sums[row * args.slots + stretch].alpha;
      total.beta += args.partial_sums[row * args.slots + stretch].beta;
    }
    store_parameter_cotangents(args, row, {float(total.alpha), float(total.beta)});
  });
}

}  // namespace jaxkern
