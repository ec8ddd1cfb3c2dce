// The activations of the gated units, the products and the convolutions, with their derivatives.
// A new one is a functor and its name here, and an entry in ops/activations.py.
#pragma once

#include <string_view>

#include "jaxkern/error.h"
#include "jaxkern/portable.h"

namespace jaxkern {

// Both within 2 ulp, flushing subnormals, and free of branches so that host loops vectorise.
JAXKERN_INLINE float fast_exp2(float x) {
#ifdef __CUDA_ARCH__
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#else
  x = x < -127 ? -127 : x > 128 ? 128 : x;  // the exponent fields of zero and infinity
  const float shifted = x + 0x1.8p23f, r = x - (shifted - 0x1.8p23f);
  const float high = ((1.5363331e-4f * r + 1.3394750e-3f) * r + 9.6183656e-3f) * r + 5.5503422e-2f;
  const float power = ((high * r + 0.24022649f) * r + 0.69314720f) * r + 1;
  return power * bit_cast<float>((bit_cast<uint32_t>(shifted) + 127) << 23);
#endif
}

JAXKERN_INLINE float fast_reciprocal(float x) {
#ifdef __CUDA_ARCH__
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#else
  return 1 / x;
#endif
}

inline constexpr float kLog2E = 1.44269504f;

// A caller that uses only `value` does not pay for `slope`.
struct Activated {
  float value, slope;
};

// 1 / (1 + 2^-z), and its derivative by z ln 2. The cap keeps 2^-z finite.
JAXKERN_INLINE Activated logistic2(float z) {
  const float odds = fast_exp2(-z), value = fast_reciprocal(1 + odds);
  return {value, (odds > 0x1p126f ? 0x1p126f : odds) * value * value};
}

struct Sigmoid {
  JAXKERN_INLINE Activated operator()(float x) const { return logistic2(kLog2E * x); }
};

struct Silu {
  JAXKERN_INLINE Activated operator()(float x) const {
    const auto [s, slope] = logistic2(kLog2E * x);
    return {x * s, s + x * slope};
  }
};

// x sigmoid(1.702 x), as CLIP approximates GELU.
struct QuickGelu {
  JAXKERN_INLINE Activated operator()(float x) const {
    const auto [s, slope] = logistic2(kLog2E * 1.702f * x);
    return {x * s, s + x * slope * 1.702f};
  }
};

// x (1 + tanh z) / 2, which is x sigmoid(2z), for z = sqrt(2 / pi) (x + 0.044715 x³).
struct GeluTanh {
  JAXKERN_INLINE Activated operator()(float x) const {
    constexpr float kLinear = 1.59576912f, kCubic = kLinear * 0.044715f;
    const auto [s, slope] = logistic2(x * (kLog2E * kLinear + kLog2E * kCubic * (x * x)));
    // Past the cap `slope` is 0, and 0 times infinity would be NaN.
    const float square = x * x < 1e4f ? x * x : 1e4f;
    return {x * s, s + x * slope * (kLinear + 3 * kCubic * square)};
  }
};

// x Phi(x). The normal tail is exp(-x² / 2) times a polynomial in 1 / (1 + 0.34 |x|), fitted to
// 1e-7. It shares the exponential with the slope and, unlike 1 + erf, does not cancel for x < 0.
struct GeluErf {
  JAXKERN_INLINE Activated operator()(float x) const {
    const float t = fast_reciprocal(1 + 0.34f * fabsf(x)), bell = fast_exp2(-kLog2E / 2 * x * x);
    const float high = ((4.3780482e-2f * t - 0.19619828f) * t + 0.25683390f) * t - 2.4496118e-2f;
    const float tail = (((high * t + 0.15370564f) * t + 0.13040854f) * t + 0.13596580f) * t * bell;
    const float phi = x < 0 ? tail : 1 - tail;
    return {x * phi, phi + 0.39894228f * x * bell};
  }
};

struct Relu {
  JAXKERN_INLINE Activated operator()(float x) const {
    return {x < 0 ? 0 : x, x > 0 ? 1.0f : 0.0f};
  }
};

struct SquaredRelu {
  JAXKERN_INLINE Activated operator()(float x) const {
    const float positive = x < 0 ? 0 : x;
    return {positive * positive, 2 * positive};
  }
};

// As in jax.nn, the slope at zero is 1.
struct LeakyRelu {
  float negative_slope = 0.01f;

  JAXKERN_INLINE Activated operator()(float x) const {
    return {x < 0 ? negative_slope * x : x, x < 0 ? negative_slope : 1};
  }
};

// e^x - 1 and e^x, for x <= 0. Near zero the difference would cancel, so there it is a series.
JAXKERN_INLINE Activated exp_minus_one(float x) {
  const float power = fast_exp2(kLog2E * x);
  const float series =
      (((x * (1.0f / 720) + 1.0f / 120) * x + 1.0f / 24) * x + 1.0f / 6) * x + 0.5f;
  return {x > -0.25f ? series * x * x + x : power - 1, power};
}

struct Elu {
  JAXKERN_INLINE Activated operator()(float x) const {
    const auto [value, slope] = exp_minus_one(x);
    return {x > 0 ? x : value, x > 0 ? 1 : slope};
  }
};

// For x >= 0 it is (1 - e) / (1 + e), where e = exp(-2x).
struct Tanh {
  JAXKERN_INLINE Activated operator()(float x) const {
    const auto [e_minus_one, e] = exp_minus_one(-2 * fabsf(x));
    const float inverse = fast_reciprocal(1 + e);
    return {copysignf(e_minus_one * inverse, x), 4 * e * inverse * inverse};
  }
};

// Which of the functors to apply. It converts to its kind, and so is false if there is none.
struct Activation {
  enum Kind {
    kNone,
    kSigmoid,
    kGeluErf,
    kGeluTanh,
    kSilu,
    kRelu,
    kSquaredRelu,
    kQuickGelu,
    kLeakyRelu,
    kElu,
    kTanh
  };

  Kind kind;
  float negative_slope;  // of kLeakyRelu

  JAXKERN_INLINE constexpr Activation(Kind kind = kNone,
                                      float negative_slope = LeakyRelu{}.negative_slope)
      : kind(kind), negative_slope(negative_slope) {}

  JAXKERN_INLINE constexpr operator Kind() const { return kind; }

  // If so, a kernel may apply it to a signal's padding too.
  bool keeps_zero() const { return kind != kSigmoid; }
};

inline Activation parse_activation(std::string_view name) {
  if (name == "sigmoid") return Activation::kSigmoid;
  if (name == "gelu_erf") return Activation::kGeluErf;
  if (name == "gelu_tanh") return Activation::kGeluTanh;
  if (name == "silu") return Activation::kSilu;
  if (name == "relu") return Activation::kRelu;
  if (name == "squared_relu") return Activation::kSquaredRelu;
  if (name == "quick_gelu") return Activation::kQuickGelu;
  if (name == "leaky_relu") return Activation::kLeakyRelu;
  if (name == "elu") return Activation::kElu;
  if (name == "tanh") return Activation::kTanh;
  reject("unknown activation '", name, "'");
}

// Calls `f(functor)`, unless there is no activation.
JAXKERN_CALLS_ANY
template <class F>
JAXKERN_INLINE void dispatch_activation(const Activation& activation, F&& f) {
  switch (activation.kind) {
    case Activation::kNone: return;
    case Activation::kSigmoid: return f(Sigmoid{});
    case Activation::kGeluErf: return f(GeluErf{});
    case Activation::kGeluTanh: return f(GeluTanh{});
    case Activation::kSilu: return f(Silu{});
    case Activation::kRelu: return f(Relu{});
    case Activation::kSquaredRelu: return f(SquaredRelu{});
    case Activation::kQuickGelu: return f(QuickGelu{});
    case Activation::kLeakyRelu: return f(LeakyRelu{activation.negative_slope});
    case Activation::kElu: return f(Elu{});
    case Activation::kTanh: return f(Tanh{});
  }
}

// One value and its slope, for code that is in no hurry. With no activation it is the identity.
JAXKERN_INLINE Activated activate(const Activation& activation, float x) {
  Activated result{x, 1};
  dispatch_activation(activation, [&](auto f) { result = f(x); });
  return result;
}

}  // namespace jaxkern
