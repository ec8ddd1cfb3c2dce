// The Snake family on the CPU: what one task computes.
#include <vector>

#include "jaxkern/cpu/parallel.h"
#include "ops/snake/addend.h"
#include "ops/snake/cpu_rows.h"
#include "ops/snake/general.h"
#include "ops/snake/stream.h"

namespace jaxkern {
namespace {

constexpr int kChunk = 256;  // longer ones repeat less at their starts, but overflow the L1 cache
static_assert(kChunk * sizeof(Float16) >= SnakeArgs::kLeastChunkBytes);

Lanes* as_lanes(LaneBuffer* buffer) { return reinterpret_cast<Lanes*>(buffer); }

int steps_left(int64_t length, int64_t time) { return clamp(length - time, 0, Place::kFar); }

template <Pass kPass>
void run_plain(const SnakeArgs& args, const RowTask& task) {
  const int64_t time = task.chunk * kChunk;
  const int steps = std::min(steps_left(task.length, time), kChunk);
  LaneBuffer x[kChunk], derivative[kChunk];
  task.load(x, args.x, task.length, time, steps);
  if (kPass != Pass::kForward) task.load(derivative, args.derivative, task.length, time, steps);

  const auto coefficients = task.coefficients();
  ParameterSums<Lanes> sums;
  vectorised([&] {
    SnakeActivation<kPass, float, Lanes> activation{coefficients};
    for (int i = 0; i < steps; ++i) {
      as_lanes(x)[i] =
          activation(as_lanes(x)[i], kPass == Pass::kForward ? Lanes{} : as_lanes(derivative)[i]);
    }
    sums = activation.sums;
  });
  task.store(x, task.length, time, steps);
  task.store_sums(sums);
}

template <Pass kPass, int kRatio>
void run_stream(const SnakeArgs& args, const StreamFilters<kRatio>& filters, const RowTask& task) {
  constexpr int kHalo = kReach<kRatio>;
  const int64_t time = task.chunk * kChunk, length = args.rows.length;
  const int left = steps_left(task.length, time), steps = std::min(left, kChunk);
  LaneBuffer x[kHalo + kChunk + kHalo], derivative[std::size(x)];
  ParameterSums<Lanes> sums{};
  if (left > 0) {
    const int before = time > 0 ? kHalo : 0, loaded = std::min(left, steps + kHalo);
    task.load(x + kHalo - before, args.x, length, time - before, before + loaded);
    if (kPass != Pass::kForward)
      task.load(derivative + kHalo - before, args.derivative, length, time - before,
                before + loaded);
    const auto load = [&](int step) {
      const int i = kHalo + std::min(step, loaded - 1);
      return Sample<Lanes>{as_lanes(x)[i],
                           kPass == Pass::kForward ? Lanes{} : as_lanes(derivative)[i]};
    };

    const auto coefficients = task.coefficients();
    vectorised([&] {
      const auto own = filters;  // which no store can alias, so its taps are broadcast only once
      SnakeStream<kPass, kRatio, float, Lanes> stream(own, coefficients);
      stream.start({time > 0 ? Place::kFar : 0, left - 1}, load);
      const auto advance = [&](int step, int tail) {  // over an input that is no longer needed
        as_lanes(x)[step] = stream.step(load(step + kHalo), {Place::kFar, tail});
      };
      int step = 0;
      for (; step < loaded - kHalo; ++step) advance(step, Place::kFar);
      for (; step < steps; ++step) advance(step, left - 3 - step);
      sums = stream.sums();
    });
  }
  const int stored = std::min(steps_left(length, time), kChunk);
  std::fill(x + steps, x + stored, LaneBuffer{});
  task.store(x, length, time, stored);
  task.store_sums(sums);
}

template <Pass kPass>
void run_general(const SnakeArgs& args, const GeneralTile& tile, const RowTask& task) {
  constexpr bool kTransposed = kPass == Pass::kCotangent;
  const int64_t x_length = args.rows.length, y_length = tile.filters.output_length(x_length);
  const int left = steps_left(task.length, task.chunk * tile.span);
  const int64_t out_length = kTransposed ? x_length : y_length,
                out_time = task.chunk * tile.out_span;
  const int count = std::min(steps_left(out_length, out_time), tile.out_span);
  std::vector<LaneBuffer> memory(tile.size());

  // `count` is the signal's samples from `time` to the rows' end.
  const auto stage = [&](LaneBuffer* to, Window window, const void* signal, int64_t length,
                         int64_t time, int count, bool repeats) {
    const int begin = std::max<int64_t>(window.before - time, 0),
              end = std::min(window.before + count, window.count);
    task.load(to + begin, signal, length, time - window.before + begin, end - begin);
    if (!repeats) return;
    std::fill(to, to + begin, to[begin]);
    std::fill(to + end, to + window.count, to[end - 1]);
  };
  ParameterSums<Lanes> sums{};
  if (left > 0) {
    stage(memory.data(), tile.x, args.x, x_length, task.chunk * tile.span, left, true);
    if (kPass != Pass::kForward) {
      stage(&memory[tile.x.count], tile.derivative, args.derivative,
            kTransposed ? y_length : x_length, task.chunk * tile.derivative_span,
            kTransposed ? tile.filters.output_length(left) : left, !kTransposed);
    }
    const auto coefficients = task.coefficients();
    vectorised([&] {
      GeneralRow<kPass, float, Lanes, 1> row{
          tile, as_lanes(memory.data()), task.chunk == 0, left, {coefficients}};
      for (int run = 0; run < tile.fast_runs(); ++run) row.activate_run(run);
      for (int t = 0; t < count; t += GeneralTile::kRun) row.decimate_run(t);
      sums = row.activation.sums;
    });
  }
  task.store(memory.data(), out_length, out_time, count);
  task.store_sums(sums);
}

}  // namespace

void snake(Executor pool, const SnakeArgs& args) {
  dispatch_pass(args.pass, [&]<Pass kPass>() {
    for_each_task(pool, args, kChunk, 25,
                  [&](const RowTask& task) { run_plain<kPass>(args, task); });
  });
  add_addend(pool, args);
}

void anti_alias_snakes(Executor pool, std::span<const SnakeArgs> members,
                       const SnakeFilters& taps) {
  for (const SnakeArgs& args : members) {
    dispatch_filters(taps, [&](const auto& filters) {
      dispatch_pass(args.pass, [&]<Pass kPass>() {
        for_each_task(pool, args, kChunk, 25 * taps.up.ratio,
                      [&](const RowTask& task) { run_stream<kPass>(args, filters, task); });
      });
    });
    add_addend(pool, args);
  }
}

void general_anti_alias_snake(Executor pool, const SnakeArgs& args, const SnakeFilters& filters) {
  // A short signal has one tile, which need be no longer.
  const GeneralTile tile(filters, args.pass, clamp(args.rows.length, 1, kChunk));
  dispatch_pass(args.pass, [&]<Pass kPass>() {
    for_each_task(pool, args, tile.span, 50 * filters.up.ratio,
                  [&](const RowTask& task) { run_general<kPass>(args, tile, task); });
  });
}

}  // namespace jaxkern
