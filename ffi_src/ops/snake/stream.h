// The anti-aliased Snake at an even ratio R with 6R taps, as a stream along time that lives in
// registers.
//
// Fast samples come in groups of R. Group p starts at sample Rp + R/2, so it lies between slow
// samples p and p + 1, and the upsampling filter couples it with the six from p - 2 to p + 3. The
// downsampling filter is centred R/2 - 1 taps later, so that many samples at the group's end reach
// from p - 1 to p + 4 instead. One step takes the newest of those inputs, makes and activates group
// p, and completes output p - 2.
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

#include "ops/snake/activation.h"

namespace jaxkern {

// An output depends on the inputs up to this far away, and trails the newest by as much.
template <int kRatio>
inline constexpr int kReach = kRatio == 2 ? 5 : 6;

// Where a step's group lies in its row. Passing the constant kFar compiles that end's checks away.
struct Place {
  static constexpr int kFar = 1 << 20;

  int head;  // p: the row's first fast sample begins the second half of group -1
  int tail;  // T - 1 - p: its last one ends the first half of group T - 1

  JAXKERN_INLINE bool first_half_is_inside() const { return head >= 0 && tail >= 0; }
  JAXKERN_INLINE bool second_half_is_inside() const { return head >= -1 && tail >= 1; }
};

template <int kRatio, class V>
struct Group {
  V sample[kRatio];

  JAXKERN_INLINE V& row_head() { return sample[kRatio / 2]; }
  JAXKERN_INLINE V& row_tail() { return sample[kRatio / 2 - 1]; }

  JAXKERN_INLINE void clear_outside(Place at) {
    JAXKERN_UNROLL
    for (int i = 0; i < kRatio; ++i) {
      if (!(i < kRatio / 2 ? at.first_half_is_inside() : at.second_half_is_inside()))
        sample[i] = V{};
    }
  }
};

// Sample i of group p meets slow sample p - 2 + lag(i) + j through weight(i, j), for j below 6.
template <int kRatio, int kSkew>
struct Filter {
  static constexpr int kTaps = 6 * kRatio, kCentre = 5 * kRatio / 2 + kSkew;

  float tap[kTaps];
  // The taps that reach past an end of the fast signal, summed for each of the three slow samples
  // at that end.
  float head[3], tail[3];

  explicit Filter(const float* taps) : head{}, tail{} {
    for (int k = 0; k < kTaps; ++k) {
      tap[k] = taps[k];
      for (int j = 0; j < 3; ++j) {
        if (k < kCentre - kRatio * j) head[j] += taps[k];
        if (k >= kCentre + kRatio * (3 - j)) tail[j] += taps[k];
      }
    }
  }

  JAXKERN_INLINE static constexpr int lag(int i) { return (i + kSkew) / kRatio; }
  JAXKERN_INLINE float weight(int i, int j) const {
    return tap[kRatio * (5 - j) + (i + kSkew) % kRatio];
  }
};

template <int kRatio>
struct StreamFilters {
  Filter<kRatio, 0> up;
  Filter<kRatio, kRatio / 2 - 1> down;

  explicit StreamFilters(const SnakeFilters& filters)
      : up(filters.up.tap), down(filters.down.tap) {}
};

// Calls `f` with the StreamFilters of filters that `can_stream`.
template <class F>
void dispatch_filters(const SnakeFilters& filters, F f) {
  filters.up.ratio == 2 ? f(StreamFilters<2>(filters)) : f(StreamFilters<4>(filters));
}

// Upsampling or, transposed, the transpose of downsampling.
template <int kRatio, class V, bool kTransposed>
struct Interpolator {
  static constexpr int kNewest = kReach<kRatio>;

  V window[kNewest + 1];  // from slow sample p - 2 on

  JAXKERN_INLINE void prime(int i, V sample, bool before_row) {
    window[i + 1] = kTransposed && before_row ? V{} : sample;
  }

  template <int kSkew>
  JAXKERN_INLINE Group<kRatio, V> step(const Filter<kRatio, kSkew>& f, V sample, Place at) {
    JAXKERN_UNROLL
    for (int j = 0; j < kNewest; ++j) window[j] = window[j + 1];
    const bool is_inside = at.tail >= kNewest - 2;
    window[kNewest] = is_inside ? sample : kTransposed ? V{} : window[kNewest - 1];

    Group<kRatio, V> group;
    JAXKERN_UNROLL
    for (int i = 0; i < kRatio; ++i) group.sample[i] = window[f.lag(i)] * f.weight(i, 0);
    JAXKERN_UNROLL
    for (int j = 1; j < 6; ++j) {
      JAXKERN_UNROLL
      for (int i = 0; i < kRatio; ++i)
        group.sample[i] = mad(window[f.lag(i) + j], f.weight(i, j), group.sample[i]);
    }
    if constexpr (kTransposed) {
      JAXKERN_UNROLL
      for (int j = 0; j < 3; ++j) {
        if (at.head == -1) group.row_head() += window[3 + j] * f.head[j];
        if (at.tail == 0) group.row_tail() += window[j] * f.tail[j];
      }
      group.clear_outside(at);
    }
    return group;
  }
};

// Downsampling or, transposed, the transpose of upsampling.
template <int kRatio, class V, bool kTransposed>
struct Decimator {
  static constexpr int kPending = kReach<kRatio>;

  V pending[kPending] = {};  // outputs under way, from p - 2 on

  template <int kSkew>
  JAXKERN_INLINE V step(const Filter<kRatio, kSkew>& f, Group<kRatio, V> group, Place at) {
    group.clear_outside(at);

    V sum[kPending + 1] = {};
    JAXKERN_UNROLL
    for (int j = 0; j < kPending; ++j) sum[j] = pending[j];
    JAXKERN_UNROLL
    for (int j = 0; j < 6; ++j) {
      JAXKERN_UNROLL
      for (int i = 0; i < kRatio; ++i)
        sum[f.lag(i) + j] = mad(group.sample[i], f.weight(i, j), sum[f.lag(i) + j]);
    }
    if constexpr (kTransposed) {
      if (at.head < 2) sum[1] += sum[0];
      if (at.tail == -2) sum[0] += sum[1] + sum[2] + sum[3];
    } else {
      JAXKERN_UNROLL
      for (int j = 0; j < 3; ++j) {
        if (at.head == -1) sum[3 + j] += group.row_head() * f.head[j];
        if (at.tail == 0) sum[j] += group.row_tail() * f.tail[j];
      }
    }
    JAXKERN_UNROLL
    for (int j = 0; j < kPending; ++j) pending[j] = sum[j + 1];
    return sum[0];
  }
};

// One time step of x and, in the tangent or cotangent pass, of the derivative that comes in.
template <class V>
struct Sample {
  V x, derivative;
};

// To produce the outputs from time t on: `start`, then one `step` for each output.
template <Pass kPass, int kRatio, class T, class V>
class SnakeStream {
 public:
  JAXKERN_INLINE SnakeStream(const StreamFilters<kRatio>& filters, const SnakeCoefficients<V>& k)
      : filters_(filters), activation_{k} {}

  // Consumes kReach inputs before t and as many from t on, from `load(offset from t)`. `at` is the
  // place of group t, and t is 0 or at least kReach. Past the end of the row, what `load` returns
  // is ignored.
  template <class Load>
  JAXKERN_INLINE void start(Place at, Load load) {
    const bool first = at.head == 0;
    JAXKERN_UNROLL
    for (int i = 0; i < kReach<kRatio>; ++i) {
      const Sample<V> sample = load(first ? 0 : i - kReach<kRatio>);
      x_.prime(i, sample.x, first);
      derivative_.prime(i, sample.derivative, first);
    }
    JAXKERN_UNROLL
    for (int i = 0; i < kReach<kRatio>; ++i) {
      const int group = i + 2 - kReach<kRatio>;  // counted from t
      step(load(i), {first ? group : Place::kFar, at.tail - group});
    }
    // Those groups count towards the sums of the stream that ends at t, if there is one.
    if (!first) activation_.sums = ParameterSums<V>{};
  }

  // Takes input t + kReach and returns output t. `at` is the place of group t + 2.
  JAXKERN_INLINE V step(Sample<V> sample, Place at) {
    if constexpr (kTransposed) {
      return step(filters_.down, filters_.up, sample, at);
    } else {
      return step(filters_.up, filters_.down, sample, at);
    }
  }

  JAXKERN_INLINE ParameterSums<V> sums() const { return activation_.sums; }

 private:
  static constexpr bool kTransposed = kPass == Pass::kCotangent;

  template <class In, class Out>
  JAXKERN_INLINE V step(const In& derivative_filter, const Out& out_filter, Sample<V> sample,
                        Place at) {
    const Group<kRatio, V> u = x_.step(filters_.up, sample.x, at);
    const Group<kRatio, V> derivative = derivative_.step(derivative_filter, sample.derivative, at);
    Group<kRatio, V> v;
    JAXKERN_UNROLL
    for (int i = 0; i < kRatio; ++i) v.sample[i] = activation_(u.sample[i], derivative.sample[i]);
    return out_.step(out_filter, v, at);
  }

  const StreamFilters<kRatio>& filters_;
  SnakeActivation<kPass, T, V> activation_;
  Interpolator<kRatio, V, false> x_;
  Interpolator<kRatio, V, kTransposed> derivative_;  // dead code in the forward pass
  Decimator<kRatio, V, kTransposed> out_;
};

}  // namespace jaxkern
