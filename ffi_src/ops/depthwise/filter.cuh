// The sums over taps, from one signal of a tile to the other.
//
// A warp takes a run of rows that all use the same taps. It keeps a window of the source in
// registers, so each tap costs it one new row and one weight, for kRun products.
#pragma once

#include "ops/depthwise/tile.cuh"

namespace jaxkern::depthwise {

template <class T>
__device__ __forceinline__ void add_product(Word<T>& sum, Word<T> a, Word<T> b) {
  for_each_element<Word<T>>([&](int i) { sum[i] = fmaf(a[i], b[i], sum[i]); });
}

// Calls `f(first, j)` for each `first + j` below `count`, where j is a constant below kGroup. So a
// window of that many registers can rotate. Only the last group tests for the end.
template <int kGroup, class F>
__device__ __forceinline__ void for_each_in_groups(int count, F f) {
  int first = 0;
#pragma unroll 1
  for (; first + kGroup <= count; first += kGroup) {
#pragma unroll
    for (int j = 0; j < kGroup; ++j) f(first, j);
  }
#pragma unroll
  for (int j = 0; j < kGroup - 1; ++j) {
    if (j >= count - first) return;
    f(first, j);
  }
}

// Adds weights[j * weight_step] * source[r + j] to sums[r], unless bit r of `skipped(j)` is set.
// There is at least one tap.
template <class T, class Skipped>
__device__ __forceinline__ void slide(Word<T> (&sums)[kRun], const Row<T>* source,
                                      const Row<T, float>* weights, int weight_step, int taps,
                                      Skipped skipped) {
  Word<T> window[kRun];
#pragma unroll
  for (int r = 0; r < kRun - 1; ++r) window[r] = read_word(source[r]);
  const auto add_tap = [&](int first, int j) {
    window[(j + kRun - 1) % kRun] = read_word((source + first)[j + kRun - 1]);
    const Word<T> weight = read_word((weights + first * weight_step)[j * weight_step]);
    const unsigned mask = skipped(first + j);
#pragma unroll
    for (int r = 0; r < kRun; ++r) {
      if (!(mask >> r & 1)) add_product<T>(sums[r], weight, window[(j + r) % kRun]);
    }
  };
  add_tap(0, 0);  // on its own, so that the sums need not be copies of the bias first
  for_each_in_groups<kRun>(taps - 1, [&](int first, int j) { add_tap(first, j + 1); });
}

// sums[r] += weights[j] * source[r * stride + j], for the first `count` of them.
template <class T>
__device__ __forceinline__ void stride_over(Word<T> (&sums)[kRun], const Row<T>* source,
                                            const Row<T, float>* weights, int stride, int taps,
                                            int count) {
#pragma unroll 1
  for (int j = 0; j < taps; ++j) {
    const Word<T> weight = read_word(weights[j]);
#pragma unroll
    for (int r = 0; r < kRun; ++r) {
      add_product<T>(sums[r], weight, read_word(source[min(r, count - 1) * stride + j]));
    }
  }
}

// What `filter` computes.
template <class T>
struct Filtering {
  const Row<T>* source;
  Span lines;    // of the result
  bool is_fast;  // whether the result is
  Word<T> bias;
  float scale;
};

// A warp's finished sums, in its staging.
template <class StagedRow>
struct Run {
  static constexpr int kChunks = kRun / kWarpRows;  // of each thread

  StagedRow* staging;
  int first_row, row_step, count;

  // Calls `f(row, staged)` for each row of which this thread has a chunk.
  template <int kUnrolled = 1, class F>
  __device__ __forceinline__ void for_each(F f) const {
#pragma unroll kUnrolled
    for (int i = 0, r = lane() / kRowChunks; i < kChunks; ++i, r += kWarpRows) {
      if (r < count) f(first_row + r * row_step, staging[r]);
    }
  }
};

// The whole block calls this. `finish(run)` gets each of this warp's runs.
template <class T, class Staged, class Finish>
__device__ __forceinline__ void filter(const auto& plan, const Shared<T, Staged>& shared,
                                       const Filtering<T>& job, Finish finish) {
  const int phases = job.is_fast ? plan.period : 1;
  const int runs = ceil_div(unsigned(job.lines.size()), kRun) * phases;
#pragma unroll 1
  for (int run = warp(); run < runs; run += kWarps) {
    const auto [group, place] = plan.by_period.divide(run);
    const int phase = phases > 1 ? place : 0,
              line = job.lines.first + (phases > 1 ? group : run) * kRun;
    const int count = min(job.lines.last - line, kRun);
    Word<T> sums[kRun];
#pragma unroll
    for (Word<T>& sum : sums) sum = job.bias;

    if (!job.is_fast && plan.period > 1) {
      stride_over<T>(sums, job.source + line * plan.period, shared.weights, plan.period, plan.taps,
                     count);
    } else {
      // A fast row takes every so many taps, and meets the last of those first.
      const int taps =
          phases > 1 ? plan.halo + (phase + plan.halo * phases < plan.taps) : plan.taps;
      const int back = job.is_fast ? taps - 1 : 0, step = job.is_fast ? -plan.period : 1;
      const Row<T>* const source = job.source + line - back;
      const Row<T, float>* const weights = shared.weights + phase + back * plan.period;
      if (shared.drops_any(plan, {line - back, line + count})) {
        // Lane r says whether row r skips a tap. If the result is x, that tap's own row of y knows.
        const TapMask* const masks = shared.dropped_taps + line - back + min(lane(), count - 1);
        slide<T>(sums, source, weights, step, taps, [&, own = *masks](int j) {
          return __ballot_sync(kWholeWarp,
                               unsigned(job.is_fast ? masks[j] >> (back - j) : own >> j) & 1);
        });
      } else if (phases == 1 || taps > 0) {
        slide<T>(sums, source, weights, step, taps, [](int) { return 0u; });
      }
    }

    if (job.scale != 1) {
#pragma unroll
      for (Word<T>& sum : sums) for_each_element<Word<T>>([&](int i) { sum[i] *= job.scale; });
    }
#pragma unroll
    for (int r = 0; r < kRun; ++r) write_word(shared.staging[r], sums[r]);
    __syncwarp();
    finish(Run<Row<T, Staged>>{shared.staging, line * phases + phase, phases, count});
    __syncwarp();
  }
}

}  // namespace jaxkern::depthwise
