// The anti-aliased Snake for any ratios and filters, on a tile that is staged as floats.
//
// As in snake_stream.h, every pass interpolates, activates, then decimates:
//
//   forward     y = down(snake(up x))
//   tangent    dy = down(snake'(up x) · up dx)
//   cotangent  dx = upᵀ(snake'(up x) · downᵀ dy)
//
// Samples are made in runs of one phase, which share their taps and most of their inputs.
// Times count from the tile's start, which is a whole sample of x, of y and of the fast signal.
#pragma once

#include "jaxkern/divisor.h"
#include "ops/snake/activation.h"

namespace jaxkern {

// What a tile holds of one signal: `count` samples from time `-before` on.
struct Window {
  int before, count;
};

// A filter's taps, with those of each phase side by side.
struct Polyphase {
  int per_phase, full_phases;  // the phases after those have one tap fewer
  float tap[Resampler::kMaxTaps + Resampler::kMaxRatio];

  explicit Polyphase(const Resampler& f)
      : per_phase(ceil_div(f.taps, f.ratio)), full_phases(f.taps - (per_phase - 1) * f.ratio) {
    for (int k = 0; k < f.taps; ++k) tap[k % f.ratio * per_phase + k / f.ratio] = f.tap[k];
  }
};

struct GeneralTile {
  // Long, to spread the cost of finding the taps, and odd, so that runs start in different banks.
  static constexpr int kRun = 15;

  SnakeFilters filters;
  Polyphase up_phases, down_phases;
  Divisor<uint32_t> up_ratio, down_ratio, last_ratio;  // the last is that of the decimating stage
  int span, derivative_span,
      out_span;  // the tile's own samples of x, the derivative and the result
  Window x, derivative, fast;
  int slow_size;           // of x and the derivative, or of the outputs that take their place
  Divisor<uint32_t> runs;  // in each phase of the fast window
  int phase_size;          // the fast signal is stored by phases of `last_ratio`, so that reads are
                           // contiguous

  // At least `least` samples of x.
  GeneralTile(const SnakeFilters& f, Pass pass, int least)
      : filters(f),
        up_phases(f.up),
        down_phases(f.down),
        up_ratio(f.up.ratio),
        down_ratio(f.down.ratio),
        span(round_up(least, f.down.ratio)) {
    const bool transposed = pass == Pass::kCotangent;
    const Resampler& last = transposed ? f.up : f.down;
    last_ratio = Divisor<uint32_t>(last.ratio);
    derivative_span = transposed ? f.output_length(span) : span,
    out_span = transposed ? span : f.output_length(span);
    const int reached = last.ratio * (round_up(out_span, kRun) - 1) + last.taps;
    runs = Divisor<uint32_t>(ceil_div(reached, f.up.ratio * kRun));
    fast = {last.centre, int(runs.value()) * f.up.ratio * kRun};
    phase_size = ceil_div(fast.count, last.ratio) | 1;
    const auto around = [&](const Resampler& r) {
      const int before = ceil_div(fast.before + r.taps - r.centre, r.ratio);
      return Window{before, before + (fast.count - fast.before + r.centre) / r.ratio + 1};
    };
    x = around(f.up);
    derivative = pass == Pass::kForward ? Window{} : around(transposed ? f.down : f.up);
    slow_size = std::max(x.count + derivative.count, round_up(out_span, kRun));
  }

  JAXKERN_INLINE int fast_runs() const { return runs.value() * filters.up.ratio; }
  JAXKERN_INLINE int size() const { return slow_size + phase_size * last_ratio.value(); }
};

// One row of a tile, or one in each lane of V. Its samples are kPitch apart in each array.
// x and a tangent are staged with their ends repeated, and a cotangent with zeros past them.
template <Pass kPass, class T, class V, int kPitch>
struct GeneralRow {
  static constexpr bool kTransposed = kPass == Pass::kCotangent;

  const GeneralTile& tile;
  V* memory;   // the windows of x, of the derivative and of the fast signal
  bool first;  // whether the tile starts the row
  int left;    // samples of x from the tile's start to the row's end; capped, and at least 1
  SnakeActivation<kPass, T, V> activation;

  JAXKERN_INLINE V* x() const { return memory; }
  JAXKERN_INLINE V* derivative() const { return memory + tile.x.count * kPitch; }
  JAXKERN_INLINE V* fast() const { return memory + tile.slow_size * kPitch; }
  JAXKERN_INLINE V* out() const { return memory; }

  // Makes and stores a run of the fast signal's window.
  JAXKERN_INLINE void activate_run(int index) {
    const auto& [up, down] = tile.filters;
    const auto [phase, run] = tile.runs.divide(index);
    const int i = phase + run * kRun * up.ratio, n = i - tile.fast.before;
    V u[kRun] = {}, derivatives[kRun] = {};
    interpolate_up(u, derivatives, n);
    if (kTransposed && up.ratio == down.ratio) {
      interpolate(derivatives, tile.down_phases, tile.down_ratio, down.centre, derivative(),
                  tile.derivative, n);
    } else if (kTransposed) {  // each sample falls on another phase of this filter
      JAXKERN_UNROLL
      for (int j = 0; j < kRun; ++j) {
        V one[1] = {};
        interpolate(one, tile.down_phases, tile.down_ratio, down.centre, derivative(),
                    tile.derivative, n + j * up.ratio);
        derivatives[j] = one[0];
      }
    }
    if (first && n <= 0) mend_end<true>(u, derivatives, n);
    if (n + (kRun - 1) * up.ratio >= last_sample()) mend_end<false>(u, derivatives, n);
    JAXKERN_UNROLL
    for (int j = 0; j < kRun; ++j) u[j] = activate(u[j], derivatives[j], n + j * up.ratio);
    if (kTransposed || up.ratio == down.ratio) {
      V* const to = fast() + int(phase * tile.phase_size + run * kRun) * kPitch;
      JAXKERN_UNROLL
      for (int j = 0; j < kRun; ++j) to[j * kPitch] = u[j];
    } else {
      JAXKERN_UNROLL
      for (int j = 0; j < kRun; ++j) fast_entry(i + j * up.ratio) = u[j];
    }
  }

  // Stores the outputs from t on, once the whole window is activated.
  JAXKERN_INLINE void decimate_run(int t) const {
    const int end = kTransposed ? left : tile.filters.output_length(left);
    V sums[kRun] = {};
    JAXKERN_NO_UNROLL
    for (int phase = 0; t < end && phase < int(tile.last_ratio.value()); ++phase) {
      add_phase<1>(sums, kTransposed ? tile.up_phases : tile.down_phases, phase,
                   fast() + (phase * tile.phase_size + t) * kPitch);
    }
    JAXKERN_UNROLL
    for (int j = 0; j < kRun; ++j) out()[(t + j) * kPitch] = t + j < end ? sums[j] : V{};
    if (kTransposed && first && t == 0 && left > 0) out()[0] = end_of_x_cotangent(0);
    if (kTransposed && t < left && left <= t + kRun)
      out()[(left - 1) * kPitch] = end_of_x_cotangent(left - 1);
  }

 private:
  static constexpr int kRun = GeneralTile::kRun;

  JAXKERN_INLINE V& fast_entry(int i) const {
    const auto [position, phase] = tile.last_ratio.divide(i);
    return fast()[int(phase * tile.phase_size + position) * kPitch];
  }

  // Fast sample n. It counts towards the parameters' sums unless it is a neighbouring tile's.
  JAXKERN_INLINE V activate(V u, V derivative, int n) {
    const ParameterSums<V> before = activation.sums;
    const V v = activation(u, derivative);
    if (kTransposed && unsigned(n) >= unsigned(tile.span * tile.filters.up.ratio))
      activation.sums = before;
    return v;
  }

  JAXKERN_INLINE int last_sample() const { return left * tile.filters.up.ratio - 1; }

  // Past an end of the row, the run from n repeats the end sample. Transposed, it is zero there.
  template <bool kHead>
  JAXKERN_INLINE void mend_end(V (&u)[kRun], V (&derivatives)[kRun], int n) const {
    const int end = kHead ? 0 : last_sample();
    V end_u[1] = {}, end_derivative[1] = {};
    if constexpr (kTransposed) {
      end_derivative[0] = end_of_v_cotangent(end, first && end == 0, end == last_sample());
    } else {
      interpolate_up(end_u, end_derivative, end);
    }
    JAXKERN_UNROLL
    for (int j = 0; j < kRun; ++j, n += tile.filters.up.ratio) {
      if (kHead ? n < end : n > end)
        u[j] = end_u[0], derivatives[j] = kTransposed ? V{} : end_derivative[0];
      if (kTransposed && n == end) derivatives[j] = end_derivative[0];
    }
  }

  // Adds one phase's taps to a run of sums. Each tap's inputs are `kStep` on from the last one's.
  // The default filters have six taps in each phase.
  template <int kStep, int kCount>
  JAXKERN_INLINE static void add_phase(V (&sums)[kCount], const Polyphase& f, int phase,
                                       const V* from) {
    int k = phase * f.per_phase;
    const int end = k + f.per_phase - (phase >= f.full_phases);
    const auto add_taps = [&]<int kTaps>() {
      JAXKERN_NO_UNROLL
      for (; k + kTaps <= end; k += kTaps, from += kTaps * kStep * kPitch) {
        JAXKERN_UNROLL
        for (int i = 0; i < kTaps; ++i) {
          JAXKERN_UNROLL
          for (int j = 0; j < kCount; ++j)
            sums[j] = mad(from[(j + i * kStep) * kPitch], f.tap[k + i], sums[j]);
        }
      }
    };
    if constexpr (kCount > 1) add_taps.template operator()<6>();
    add_taps.template operator()<1>();
  }

  // Fast samples n, n + ratio and so on, from a slow window.
  template <int kCount>
  JAXKERN_INLINE static void interpolate(V (&sums)[kCount], const Polyphase& f,
                                         const Divisor<uint32_t>& ratio, int centre, const V* slow,
                                         Window window, int n) {
    const auto [newest, phase] = ratio.divide(n + centre + window.before * ratio.value());
    add_phase<-1>(sums, f, phase, slow + int(newest) * kPitch);
  }

  // Of x and, if the derivative is a tangent, of that.
  template <int kCount>
  JAXKERN_INLINE void interpolate_up(V (&u)[kCount], V (&tangents)[kCount], int n) const {
    const int centre = tile.filters.up.centre;
    interpolate(u, tile.up_phases, tile.up_ratio, centre, x(), tile.x, n);
    if constexpr (kPass == Pass::kTangent) {
      interpolate(tangents, tile.up_phases, tile.up_ratio, centre, derivative(), tile.derivative,
                  n);
    }
  }

  JAXKERN_INLINE static float sum_taps(const Resampler& f, int from, int to, int step) {
    float sum = 0;
    JAXKERN_NO_UNROLL
    for (int k = from; k <= to; k += step) sum += f.tap[k];
    return sum;
  }

  // A signal's first or last sample stands for all those past that end, and takes their taps too.

  JAXKERN_INLINE V end_of_v_cotangent(int n, bool is_head, bool is_tail) const {
    const Resampler& f = tile.filters.down;
    const auto [newest, phase] =
        tile.down_ratio.divide(n + f.centre + tile.derivative.before * f.ratio);
    const V* from = derivative() + int(newest) * kPitch;
    V sum{};
    JAXKERN_NO_UNROLL
    for (int k = phase; k < f.taps; k += f.ratio, from -= kPitch) {
      sum += *from * sum_taps(f, is_head ? 0 : k, is_tail ? f.taps - 1 : k, 1);
    }
    return sum;
  }

  JAXKERN_INLINE V end_of_x_cotangent(int t) const {
    const Resampler& f = tile.filters.up;
    const bool is_head = first && t == 0, is_tail = t == left - 1;
    V sum{};
    JAXKERN_NO_UNROLL
    for (int k = 0; k < f.taps; ++k) {
      const int from = is_tail ? tile.up_ratio.divide(k).remainder : k;
      sum += fast_entry(t * f.ratio + k) * sum_taps(f, from, is_head ? f.taps - 1 : k, f.ratio);
    }
    return sum;
  }
};

}  // namespace jaxkern
