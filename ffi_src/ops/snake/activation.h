// The Snake activation of one row, with its derivatives. With s, c = sin, cos(alpha * u):
//
//   v = u + s² / beta     dv/du = 1 + 2 alpha s c / beta
//                         dv/dalpha = 2 u s c / beta
//                         dv/dbeta = -s² / beta²
#pragma once

#include "ops/snake/sine.h"
#include "ops/snake/snake.h"

namespace jaxkern {

// V is float, or a vector with a row in each lane.
template <class V>
struct SnakeCoefficients {
  V alpha, inverse_beta;
  V by_alpha;  // what multiplies u s c in the derivative by the alpha parameter
  V by_beta;   // what multiplies s² in the derivative by the beta parameter

  JAXKERN_INLINE V value(V u, V s) const { return mad(s * inverse_beta, s, u); }
};

// From one row's parameters, and their tangents.
JAXKERN_INLINE SnakeCoefficients<float> make_coefficients(float alpha, float beta, bool log_scale,
                                                          float d_alpha = 1, float d_beta = 1) {
  if (log_scale) {
    alpha = expf(alpha), beta = expf(beta);
    d_alpha *= alpha, d_beta *= beta;
  }
#ifdef __CUDA_ARCH__
  const float inverse = __fdividef(1, beta + 1e-9f);  // within an ulp, with no call for rare cases
#else
  const float inverse = 1 / (beta + 1e-9f);
#endif
  return {alpha, inverse, 2 * inverse * d_alpha, -inverse * (inverse * d_beta)};
}

template <Pass kPass>
JAXKERN_INLINE SnakeCoefficients<float> load_coefficients(const SnakeArgs& args, int64_t row) {
  if (args.repeats) row = args.period.divide(row).remainder;
  const float alpha = args.alpha[row], beta = args.beta[row];
  float d_alpha = 1, d_beta = 1;
  if constexpr (kPass == Pass::kTangent) {
    d_alpha = args.alpha_tangent ? args.alpha_tangent[row] : 0;
    d_beta = args.beta_tangent ? args.beta_tangent[row] : 0;
  }
  return make_coefficients(alpha, beta, args.log_scale, d_alpha, d_beta);
}

JAXKERN_INLINE void store_parameter_cotangents(const SnakeArgs& args, int64_t row,
                                               ParameterSums<float> sums) {
  const auto k = load_coefficients<Pass::kCotangent>(args, row);
  if (args.alpha_cotangent) args.alpha_cotangent[row] = k.by_alpha * sums.alpha;
  if (args.beta_cotangent) args.beta_cotangent[row] = k.by_beta * sums.beta;
}

// T is the signal's element type.
template <Pass kPass, class T, class V>
struct SnakeActivation {
  // The derivatives by the parameters are proportional to the sine, so a small alpha needs it to be
  // relatively accurate. 16-bit signals, which are short of instructions, take the cheapest sine
  // whose error stays far below their own rounding.
  static constexpr SineError kSineError = sizeof(T) == 4            ? SineError::kFine
                                          : kPass == Pass::kForward ? SineError::kAbsolute
                                                                    : SineError::kCoarse;

  SnakeCoefficients<V> k;
  ParameterSums<V> sums{};

  // Forward: v. Tangent: dv, given du as `derivative`. Cotangent: that of u, given that of v.
  JAXKERN_INLINE V operator()(V u, V derivative) {
    const auto [s, c] = sin_cos<kSineError>(k.alpha * u);
    const V by_u = 2 * k.alpha * k.inverse_beta;
    if constexpr (kPass == Pass::kForward) {
      return k.value(u, s);
    } else if constexpr (kPass == Pass::kTangent) {
      return mad(s, mad(c, mad(by_u, derivative, k.by_alpha * u), k.by_beta * s), derivative);
    } else {
      const V with_s = derivative * s, with_sc = with_s * c;
      sums.alpha = mad(with_sc, u, sums.alpha);
      sums.beta = mad(with_s, s, sums.beta);
      return mad(by_u, with_sc, derivative);
    }
  }
};

}  // namespace jaxkern
