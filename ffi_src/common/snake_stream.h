// The anti-aliased Snake at ratio 2 with 12 taps, as a stream along time that lives in registers.
//
// Either filter couples sample m of the slow signal with sample n of the fast one through tap
// n + 5 - 2m. So fast samples come in pairs: pair p, which is n = 2p + 1 and 2p + 2, lies between
// slow samples p and p + 1 and touches the six from p - 2 to p + 3. One step takes input p + 3,
// makes and activates pair p, and completes output p - 2.
//
// All three passes have that shape, because the transpose of a decimator is an interpolator:
//
//   forward     y = down(snake(up x))
//   tangent    dy = down(snake'(up x) · up dx)
//   cotangent  dx = upᵀ(snake'(up x) · downᵀ dy)
//
// Each filter repeats the ends of its own input. Its transpose therefore reads zeros past the ends,
// and folds whatever it would write there into the end samples.
#pragma once

#include "common/snake_activation.h"

namespace jaxkern {

// An output depends on the inputs up to this far away, and trails the newest by as much.
inline constexpr int kReach = 5;

// Where a step's pair lies in its row. Passing the constant kFar compiles that end's checks away.
struct Place {
  static constexpr int kFar = 1 << 20;

  int head;  // p: the row's first fast sample is the second of pair -1
  int tail;  // T - 1 - p: its last one is the first of pair T - 1

  JAXKERN_INLINE bool first_is_inside() const { return head >= 0 && tail >= 0; }
  JAXKERN_INLINE bool second_is_inside() const { return head >= -1 && tail >= 1; }
  JAXKERN_INLINE bool input_is_inside() const { return tail >= 3; }
};

struct Filter {
  static constexpr int kTaps = 12;

  float tap[kTaps];
  // The taps that reach past an end of the fast signal, summed for each of the three slow samples
  // at that end.
  float head[3], tail[3];

  explicit Filter(const float* taps) : head{}, tail{} {
    for (int k = 0; k < kTaps; ++k) {
      tap[k] = taps[k];
      for (int j = 0; j < 3; ++j) {
        if (k < 5 - 2 * j) head[j] += taps[k];
        if (k > 10 - 2 * j) tail[j] += taps[k];
      }
    }
  }
};

struct StreamFilters {
  Filter up, down;

  explicit StreamFilters(const SnakeFilters& filters)
      : up(filters.up.tap), down(filters.down.tap) {}
};

template <class V>
struct Pair {
  V first, second;
};

// Upsampling or, transposed, the transpose of downsampling.
template <class V, bool kTransposed>
struct Interpolator {
  V window[6];

  JAXKERN_INLINE void prime(int i, V sample, bool before_row) {
    window[i + 1] = kTransposed && before_row ? V{} : sample;
  }

  JAXKERN_INLINE Pair<V> step(const Filter& f, V sample, Place at) {
    JAXKERN_UNROLL
    for (int j = 0; j < 5; ++j) window[j] = window[j + 1];
    window[5] = at.input_is_inside() ? sample : kTransposed ? V{} : window[4];

    Pair<V> pair{window[0] * f.tap[10], window[0] * f.tap[11]};
    JAXKERN_UNROLL
    for (int j = 1; j < 6; ++j) {
      pair.first = mad(window[j], f.tap[10 - 2 * j], pair.first);
      pair.second = mad(window[j], f.tap[11 - 2 * j], pair.second);
    }
    if constexpr (kTransposed) {
      JAXKERN_UNROLL
      for (int j = 0; j < 3; ++j) {
        if (at.head == -1) pair.second += window[3 + j] * f.head[j];
        if (at.tail == 0) pair.first += window[j] * f.tail[j];
      }
      if (!at.first_is_inside()) pair.first = V{};
      if (!at.second_is_inside()) pair.second = V{};
    }
    return pair;
  }
};

// Downsampling or, transposed, the transpose of upsampling.
template <class V, bool kTransposed>
struct Decimator {
  V pending[5] = {};  // outputs under way, oldest first

  JAXKERN_INLINE V step(const Filter& f, Pair<V> pair, Place at) {
    if (!at.first_is_inside()) pair.first = V{};
    if (!at.second_is_inside()) pair.second = V{};

    V sum[6];
    JAXKERN_UNROLL
    for (int j = 0; j < 6; ++j) {
      sum[j] = mad(pair.first, f.tap[10 - 2 * j], j < 5 ? pending[j] : V{});
      sum[j] = mad(pair.second, f.tap[11 - 2 * j], sum[j]);
    }
    if constexpr (kTransposed) {
      if (at.head < 2) sum[1] += sum[0];
      if (at.tail == -2) sum[0] += sum[1] + sum[2] + sum[3];
    } else {
      JAXKERN_UNROLL
      for (int j = 0; j < 3; ++j) {
        if (at.head == -1) sum[3 + j] += pair.second * f.head[j];
        if (at.tail == 0) sum[j] += pair.first * f.tail[j];
      }
    }
    JAXKERN_UNROLL
    for (int j = 0; j < 5; ++j) pending[j] = sum[j + 1];
    return sum[0];
  }
};

// One time step of x, and of the tangent or cotangent that the derivative passes carry.
template <class V>
struct Sample {
  V x, seed;
};

// To produce the outputs from time t on: `start`, then one `step` for each output.
template <Pass kPass, class T, class V>
class SnakeStream {
 public:
  JAXKERN_INLINE SnakeStream(const StreamFilters& filters, const SnakeCoefficients<V>& k)
      : filters_(filters), activation_{k} {}

  // Consumes inputs t - 5 to t + 4 from `load(offset from t)`. `at` is the place of pair t, and t
  // is 0 or at least kReach. Past the end of the row, what `load` returns is ignored.
  template <class Load>
  JAXKERN_INLINE void start(Place at, Load load) {
    const bool first = at.head == 0;
    JAXKERN_UNROLL
    for (int i = 0; i < kReach; ++i) {
      const Sample<V> sample = load(first ? 0 : i - kReach);
      x_.prime(i, sample.x, first);
      seed_.prime(i, sample.seed, first);
    }
    JAXKERN_UNROLL
    for (int i = 0; i < kReach; ++i) {
      step(load(i), {first ? i - 3 : Place::kFar, at.tail - (i - 3)});
    }
    // Those pairs count towards the sums of the stream that ends at t, if there is one.
    if (!first) activation_.sums = ParameterSums<V>{};
  }

  // Takes input t + 5 and returns output t. `at` is the place of pair t + 2.
  JAXKERN_INLINE V step(Sample<V> sample, Place at) {
    const Pair<V> u = x_.step(filters_.up, sample.x, at);
    const Pair<V> seed = seed_.step(kTransposed ? filters_.down : filters_.up, sample.seed, at);
    const Pair<V> v{activation_(u.first, seed.first), activation_(u.second, seed.second)};
    return out_.step(kTransposed ? filters_.up : filters_.down, v, at);
  }

  JAXKERN_INLINE ParameterSums<V> sums() const { return activation_.sums; }

 private:
  static constexpr bool kTransposed = kPass == Pass::kCotangent;

  const StreamFilters& filters_;
  SnakeActivation<kPass, T, V> activation_;
  Interpolator<V, false> x_;
  Interpolator<V, kTransposed> seed_;  // dead code in the forward pass
  Decimator<V, kTransposed> out_;
};

}  // namespace jaxkern
