// The anti-aliased Snake for any ratios and filters, on a tile that is staged as floats.
//
// As in snake_stream.h, every pass interpolates, activates, then decimates:
//
//   forward     y = down(snake(up x))
//   tangent    dy = down(snake'(up x) · up dx)
//   cotangent  dx = upᵀ(snake'(up x) · downᵀ dy)
//
// Times count from the tile's start, which is a whole sample of x, of y and of the fast signal.
#pragma once

#include "common/divisor.h"
#include "common/snake_activation.h"

namespace jaxkern {

// What a tile holds of one signal: `count` samples from time `-before` on.
struct Window {
  int before, count;
};

struct GeneralTile {
  SnakeFilters filters;
  Divisor<uint32_t> up_ratio, down_ratio, last_ratio;  // the last is that of the decimating stage
  int span, seed_span, out_span;  // the tile's own samples of x, the seed and the result
  Window x, seed, fast;
  int phase_size;  // the fast signal is stored by phases of `last_ratio`, so that reads are
                   // contiguous

  // At least `least` samples of x.
  GeneralTile(const SnakeFilters& f, Pass pass, int least)
      : filters(f),
        up_ratio(f.up.ratio),
        down_ratio(f.down.ratio),
        span(round_up(least, f.down.ratio)) {
    const bool transposed = pass == Pass::kCotangent;
    const Resampler& last = transposed ? f.up : f.down;
    last_ratio = Divisor<uint32_t>(last.ratio);
    seed_span = transposed ? f.output_length(span) : span,
    out_span = transposed ? span : f.output_length(span);
    fast = {last.centre, last.ratio * (out_span - 1) + last.taps};
    phase_size = ceil_div(fast.count, last.ratio) | 1;
    const auto around = [&](const Resampler& r) {
      const int before = ceil_div(fast.before + r.taps - r.centre, r.ratio);
      return Window{before, before + (fast.count - fast.before + r.centre) / r.ratio + 1};
    };
    x = around(f.up);
    seed = pass == Pass::kForward ? Window{} : around(transposed ? f.down : f.up);
  }

  JAXKERN_INLINE int fast_size() const { return phase_size * last_ratio.value(); }
  JAXKERN_INLINE int size() const { return x.count + seed.count + fast_size(); }
};

// One row of a tile, or one in each lane of V. Its samples are `pitch` apart in each array.
// x and a tangent are staged with their ends repeated, and a cotangent with zeros past them.
template <Pass kPass, class T, class V>
struct GeneralRow {
  static constexpr bool kTransposed = kPass == Pass::kCotangent;

  const GeneralTile& tile;
  V* memory;  // the windows of x, of the seed and of the fast signal
  int pitch;
  bool first;  // whether the tile starts the row
  int left;    // samples of x from the tile's start to the row's end; capped, and at least 1
  SnakeActivation<kPass, T, V> activation;

  JAXKERN_INLINE V* x() const { return memory; }
  JAXKERN_INLINE V* seed() const { return memory + tile.x.count * pitch; }
  JAXKERN_INLINE V* fast() const { return seed() + tile.seed.count * pitch; }

  // Makes and stores entry i of the fast signal's window.
  JAXKERN_INLINE void activate(int i) {
    const auto& [up, down] = tile.filters;
    const int wanted = i - tile.fast.before, last = left * up.ratio - 1;
    const int n = std::min(first ? std::max(wanted, 0) : wanted, last);
    const V u = interpolate(up, tile.up_ratio, x(), tile.x, n, false, false);
    V v{};
    if constexpr (kPass == Pass::kForward) {
      v = activation(u, V{});
    } else if constexpr (kPass == Pass::kTangent) {
      v = activation(u, interpolate(up, tile.up_ratio, seed(), tile.seed, n, false, false));
    } else if (n == wanted) {
      const ParameterSums<V> before = activation.sums;
      v = activation(
          u, interpolate(down, tile.down_ratio, seed(), tile.seed, n, first && n == 0, n == last));
      if (n < 0 || n >= tile.span * up.ratio) activation.sums = before;  // a neighbour's
    }
    const auto [position, phase] = tile.last_ratio.divide(i);
    fast()[int(phase * tile.phase_size + position) * pitch] = v;
  }

  // Output t, once the whole window is activated.
  JAXKERN_INLINE V output(int t) const {
    if (t >= (kTransposed ? left : tile.filters.output_length(left))) return V{};
    const Resampler& f = kTransposed ? tile.filters.up : tile.filters.down;
    const bool folds_head = kTransposed && first && t == 0,
               folds_tail = kTransposed && t == left - 1;
    V sum{};
    for (int phase = 0; phase < f.ratio; ++phase) {
      const V* from = fast() + (phase * tile.phase_size + t) * pitch;
      if (folds_head || folds_tail) {
        // The samples of x past the ends reach the same fast samples, whole ratios of taps away.
        for (int k = phase; k < f.taps; k += f.ratio, from += pitch) {
          sum += *from * sum_taps(f, folds_tail ? phase : k, folds_head ? f.taps - 1 : k, f.ratio);
        }
      } else {
        sum = add_phase(f, phase, from, pitch, sum);
      }
    }
    return sum;
  }

 private:
  // Adds one phase's taps times the samples `step` apart. The default filters have six in each.
  JAXKERN_INLINE static V add_phase(const Resampler& f, int k, const V* from, int step, V sum) {
    JAXKERN_NO_UNROLL
    for (; k + 5 * f.ratio < f.taps; k += 6 * f.ratio, from += 6 * step) {
      JAXKERN_UNROLL
      for (int j = 0; j < 6; ++j) sum = mad(from[j * step], f.tap[k + j * f.ratio], sum);
    } JAXKERN_NO_UNROLL
    for (; k < f.taps; k += f.ratio, from += step) sum = mad(*from, f.tap[k], sum);
    return sum;
  }

  JAXKERN_INLINE static float sum_taps(const Resampler& f, int from, int to, int step) {
    float sum = 0;
    JAXKERN_NO_UNROLL
    for (int k = from; k <= to; k += step) sum += f.tap[k];
    return sum;
  }

  // Fast sample n from a slow window. If it `folds` an end, it stands for all those past that end.
  JAXKERN_INLINE V interpolate(const Resampler& f, const Divisor<uint32_t>& ratio, const V* slow,
                               Window window, int n, bool folds_head, bool folds_tail) const {
    const auto [newest, phase] = ratio.divide(n + f.centre + window.before * f.ratio);
    const V* from = slow + int(newest) * pitch;
    V sum{};
    if (folds_head || folds_tail) {
      for (int k = phase; k < f.taps; k += f.ratio, from -= pitch) {
        sum += *from * sum_taps(f, folds_head ? 0 : k, folds_tail ? f.taps - 1 : k, 1);
      }
      return sum;
    }
    return add_phase(f, phase, from, -pitch, sum);
  }
};

}  // namespace jaxkern
