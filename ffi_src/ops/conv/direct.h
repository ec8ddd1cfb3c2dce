// The convolutions' definitions, for a few elements of the result at a time.
#pragma once

#include "ops/conv/conv.h"

namespace jaxkern {

// The step of x that a tap joins to step t of y, or -1 if that is padding.
JAXKERN_INLINE int64_t source_step(const Convolution& c, int64_t t, int64_t tap) {
  const Window& w = c.window;
  const int64_t at = t * w.stride + tap * w.dilation - w.before;
  return at >= 0 && at % w.upsampling == 0 && at / w.upsampling < c.x_steps ? at / w.upsampling
                                                                            : -1;
}

template <class T>
JAXKERN_INLINE float after_prologue(const Prologue& in, float x, int64_t entry, int64_t u,
                                    int64_t input) {
  const auto& [activation, snake, lengths] = in;
  if (lengths && u >= lengths[entry]) return 0;
  if (!snake.alpha) return float(T(activate(activation, x).value));
  return float(T(SnakeActivation<Pass::kForward, T, float>{snake.coefficients(input)}(x, 0)));
}

// What the convolution multiplies: step u of the signal after the prologue, and a weight.
template <class T>
JAXKERN_INLINE float signal_at(const ConvArgs& args, int64_t entry, int64_t u, int64_t input) {
  return after_prologue<T>(args.in, float(*args.x.at<T>(entry, u, input)), entry, u, input);
}

template <class T>
JAXKERN_INLINE float signal_at(const AntiAliasConvArgs& args, int64_t entry, int64_t u,
                               int64_t input) {
  const auto& [up, down] = args.filters;
  const int64_t length = args.out.lengths ? args.out.length_of(entry) : args.x_steps;
  SnakeActivation<Pass::kForward, T, float> snake{args.snake.coefficients(input)};
  float y = 0;
  for (int k = 0; u < length && k < down.taps; ++k) {
    const int64_t reach = clamp(2 * u + k - down.centre, 0, 2 * length - 1) + up.centre;
    float fast = 0;
    for (int j = reach % 2; j < up.taps; j += 2) {
      fast += up.tap[j] * float(*args.x.at<T>(entry, clamp((reach - j) / 2, 0, length - 1), input));
    }
    y += down.tap[k] * snake(fast, 0);
  }
  return float(T(y));
}

template <class T>
JAXKERN_INLINE float weight_at(const ConvArgs& args, int64_t tap, int64_t i, int64_t o) {
  return float(*args.weights.at<T>(tap, args.transposed ? o : i, args.transposed ? i : o));
}

template <class T>
JAXKERN_INLINE float weight_at(const AntiAliasConvArgs& args, int64_t tap, int64_t i, int64_t o) {
  const PackedWeights& w = args.weights;
  const int64_t chunk = i / w.width * args.window.taps + tap;
  return float(
      static_cast<const T*>(w.data)[(chunk * w.columns + w.column(o)) * w.width + i % w.width]);
}

// Four outputs of one step, which the binding makes sure are of one group.
template <class T, class Args>
JAXKERN_INLINE Vector<float, 4> sum_taps(const Args& args, int64_t entry, int64_t t,
                                         int64_t first) {
  const int64_t inputs = args.group_inputs(), first_input = first / args.group_outputs() * inputs;
  Vector<float, 4> sums{};
  for (int64_t tap = 0; tap < args.window.taps; ++tap) {
    const int64_t u = source_step(args, t, tap), k = args.window.stored(tap);
    for (int64_t i = 0; u >= 0 && i < inputs; ++i) {
      const float x = signal_at<T>(args, entry, u, first_input + i);
      JAXKERN_UNROLL
      for (int j = 0; j < 4; ++j) {
        if (first + j < args.outputs) sums[j] += x * weight_at<T>(args, k, i, first + j);
      }
    }
  }
  return sums;
}

template <class T, class Args>
struct DirectForward {
  Args args;

  JAXKERN_INLINE int64_t count() const { return args.batch * args.y_steps * quads(); }
  JAXKERN_INLINE int64_t quads() const { return (args.outputs + 3) / 4; }

  JAXKERN_INLINE void operator()(int64_t index) const {
    const int64_t line = index / quads(), first = index % quads() * 4;
    const int64_t entry = line / args.y_steps, t = line % args.y_steps;
    Vector<float, 4> sums = sum_taps<T>(args, entry, t, first);
    if constexpr (std::is_same_v<Args, ConvArgs>) {
      JAXKERN_UNROLL
      for (int j = 0; j < 4; ++j) {
        if (!args.slope.activation || first + j >= args.outputs) break;
        const float primal = float(*args.slope.primal.template at<T>(entry, t, first + j));
        sums[j] *= float(T(activate(args.slope.activation, primal).slope));
      }
    }
    FourColumns<T, /*kCombinesAll=*/true>::finish(args.out, entry, t, first, sums, {});
  }
};

template <class T>
using DirectConv = DirectForward<T, ConvArgs>;
template <class T>
using DirectAntiAliasConv = DirectForward<T, AntiAliasConvArgs>;

// All the outputs of one step.
template <class T>
struct DirectResidualUnit {
  ResidualUnitArgs args;

  JAXKERN_INLINE int64_t count() const { return args.first.batch * args.first.y_steps; }

  JAXKERN_INLINE void operator()(int64_t index) const {
    const auto& [first, second] = args;
    const int64_t entry = index / first.y_steps, t = index % first.y_steps;
    float middle[ResidualUnitArgs::kMostMiddleChannels];
    for (int quad = 0; quad < first.outputs; quad += 4) {
      const Vector<float, 4> sums = sum_taps<T>(first, entry, t, quad);
      for (int i = quad; i < quad + 4 && i < first.outputs; ++i) {
        middle[i] =
            after_prologue<T>(second.in, sums[i - quad] + bias_at<T>(first.out, i), entry, t, i);
      }
    }
    for (int64_t quad = 0; quad < second.outputs; quad += 4) {
      Vector<float, 4> sums{};
      for (int j = 0; j < 4 && quad + j < second.outputs; ++j) {
        for (int i = 0; i < first.outputs; ++i)
          sums[j] += middle[i] * weight_at<T>(second, 0, i, quad + j);
      }
      FourColumns<T, /*kCombinesAll=*/true>::finish(second.out, entry, t, quad, sums, {});
    }
  }
};

// One weight, or after those one sum for the bias.
template <class T>
struct DirectWeightGradient {
  WeightGradientArgs args;

  JAXKERN_INLINE int64_t count() const {
    return (weight_rows() + (args.bias ? args.window.upsampling : 0)) * args.outputs;
  }
  JAXKERN_INLINE int64_t weight_rows() const { return args.window.taps * args.group_inputs(); }

  JAXKERN_INLINE void operator()(int64_t index) const {
    const int64_t row = index / args.outputs, o = index % args.outputs;
    if (const int64_t phase = row - weight_rows(); phase >= 0) {
      args.bias[phase * args.outputs + o] = sum(o, [&](int64_t, int64_t t, float g) {
        return t % args.window.upsampling == phase ? g : 0;
      });
      return;
    }
    const int64_t inputs = args.group_inputs(), first_input = o / args.group_outputs() * inputs;
    const int64_t tap = row / inputs, i = row % inputs, k = args.window.stored(tap);
    const float total = sum(o, [&](int64_t entry, int64_t t, float g) {
      const int64_t u = source_step(args, t, tap);
      if (u < 0) return 0.0f;
      const float x = float(*args.x.at<T>(entry, u, first_input + i));
      return g * float(T(activate(args.input_activation, x).value));
    });
    if (args.float_result) {
      *args.weights.at<float>(k, i, o) = total;
    } else {
      *args.weights.at<T>(k, i, o) = T(total);
    }
  }

  // In double precision, since one thread adds every step in turn.
  template <class F>
  JAXKERN_INLINE float sum(int64_t output, F term) const {
    double total = 0;
    for (int64_t entry = 0; entry < args.batch; ++entry) {
      for (int64_t t = 0; t < args.y_steps; ++t) {
        total += term(entry, t, float(*args.y_cotangent.at<T>(entry, t, output)));
      }
    }
    return total;
  }
};

}  // namespace jaxkern
