#include "ops/snake/cpu_rows.h"

#include <type_traits>

#include "jaxkern/cpu/parallel.h"

namespace jaxkern {
namespace {

// Of a square of kLanes vectors. Each round swaps the off-diagonal blocks of one size.
void transpose(const LaneBuffer* from, LaneBuffer* to) {
  using Indices [[gnu::vector_size(sizeof(Lanes))]] = int;
  constexpr Indices kOwn{0, 1, 2, 3, 4, 5, 6, 7};
  Lanes v[kLanes];
  JAXKERN_UNROLL
  for (int i = 0; i < kLanes; ++i) v[i] = bit_cast<Lanes>(from[i]);
  JAXKERN_UNROLL
  for (int size = 1; size < kLanes; size *= 2) {
    const Indices first = kOwn + (kOwn & size) * (kLanes / size - 1);
    JAXKERN_UNROLL
    for (int i = 0; i < kLanes; ++i) {
      if (i & size) continue;
      const Lanes upper = v[i], lower = v[i + size];
      v[i] = __builtin_shuffle(upper, lower, first);
      v[i + size] = __builtin_shuffle(upper, lower, first + size);
    }
  }
  JAXKERN_UNROLL
  for (int i = 0; i < kLanes; ++i) to[i] = bit_cast<LaneBuffer>(v[i]);
}

}  // namespace

RowTask::RowTask(const SnakeArgs& args, int64_t first_row, int size, int64_t chunk)
    : chunk(chunk),
      length(args.length_of(first_row)),
      args_(args),
      first_row_(first_row),
      size_(size) {}

SnakeCoefficients<Lanes> RowTask::coefficients() const {
  SnakeCoefficients<Lanes> k{};
  for (int lane = 0; lane < kLanes; ++lane) {
    const auto one = dispatch_pass(
        args_.pass, [&]<Pass kPass>() { return load_coefficients<kPass>(args_, row(lane)); });
    k.alpha[lane] = one.alpha, k.inverse_beta[lane] = one.inverse_beta;
    k.by_alpha[lane] = one.by_alpha, k.by_beta[lane] = one.by_beta;
  }
  return k;
}

template <class Buffer, class F>
void RowTask::for_each(Buffer* buffer, int64_t signal_length, int64_t time, int steps, F f) const {
  constexpr bool kStores = std::is_const_v<Buffer>;
  const int lanes = kStores ? size_ : kLanes;
  const int64_t inner = args_.rows.inner;
  int64_t starts[kLanes];
  for (int lane = 0; lane < kLanes; ++lane)
    starts[lane] = (row(lane) / inner * signal_length + time) * inner + row(lane) % inner;

  vectorised([&] {
    if (const int64_t first = starts[0];
        size_ == kLanes && starts[kLanes - 1] - first == kLanes - 1) {
      for (int step = 0; step < steps; ++step) {
        for (int i = 0; i < kLanes; ++i) f(buffer[step].lane[i], first + step * inner + i);
      }
      return;
    }
    int step = 0;
    for (; inner == 1 && step + kLanes <= steps; step += kLanes) {
      LaneBuffer square[kLanes];
      if constexpr (kStores) transpose(buffer + step, square);
      for (int lane = 0; lane < lanes; ++lane) {
        for (int i = 0; i < kLanes; ++i) f(square[lane].lane[i], starts[lane] + step + i);
      }
      if constexpr (!kStores) transpose(square, buffer + step);
    }
    for (int lane = 0; lane < lanes; ++lane) {
      for (int i = step; i < steps; ++i) f(buffer[i].lane[lane], starts[lane] + i * inner);
    }
  });
}

void RowTask::load(LaneBuffer* to, const void* signal, int64_t signal_length, int64_t time,
                   int steps) const {
  if (!signal) return void(std::fill_n(to, steps, LaneBuffer{}));
  dispatch_float(args_.dtype, [&]<class T>() {
    for_each(to, signal_length, time, steps,
             [from = static_cast<const T*>(signal)](float& x, int64_t at) { x = float(from[at]); });
  });
}

void RowTask::store(const LaneBuffer* from, int64_t signal_length, int64_t time, int steps) const {
  if (!args_.out) return;
  dispatch_float(args_.dtype, [&]<class T>() {
    for_each(from, signal_length, time, steps,
             [to = static_cast<T*>(args_.out)](float x, int64_t at) { to[at] = T(x); });
  });
}

void RowTask::store_sums(const ParameterSums<Lanes>& sums) const {
  for (int lane = 0; args_.partial_sums && lane < size_; ++lane) {
    args_.partial_sums[row(lane) * args_.slots + chunk] = {sums.alpha[lane], sums.beta[lane]};
  }
}

void for_each_task(const ThreadPool& pool, const SnakeArgs& args, int span, int cost,
                   const std::function<void(const RowTask&)>& run) {
  const int64_t rows = args.rows.outer * args.rows.inner, groups = ceil_div(rows, kLanes);
  const int64_t chunks = ceil_div(args.rows.length, span);
  args.require_slots(chunks);
  parallel_for(pool, groups * chunks, 500 + cost * std::min<int64_t>(args.rows.length, span),
               [&](int64_t task) {
                 // Consecutive tasks are neighbours in memory.
                 const bool along_time = args.rows.inner == 1;
                 const int64_t group = along_time ? task / chunks : task % groups;
                 const int64_t chunk = along_time ? task % chunks : task / groups;
                 const int64_t end = std::min(rows, (group + 1) * kLanes);
                 for (int64_t first = group * kLanes, next; first < end; first = next) {
                   for (next = first + 1;
                        next < end && args.length_of(next) == args.length_of(first);)
                     ++next;
                   run(RowTask(args, first, next - first, chunk));
                 }
               });

  if (!args.partial_sums) return;
  parallel_for(pool, rows, 50 + 4 * chunks, [&](int64_t row) {
    ParameterSums<double> total{};
    for (int64_t chunk = 0; chunk < chunks; ++chunk) {
      total.alpha += args.partial_sums[row * args.slots + chunk].alpha;
      total.beta += args.partial_sums[row * args.slots + chunk].beta;
    }
    store_parameter_cotangents(args, row, {float(total.alpha), float(total.beta)});
  });
}

}  // namespace jaxkern
