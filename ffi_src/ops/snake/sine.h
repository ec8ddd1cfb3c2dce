// Sine and cosine up to a shared sign, which is all that sin² and sin·cos need.
// V is float or, on the host, a GCC vector of floats.
#pragma once

#include "jaxkern/portable.h"

namespace jaxkern {

template <class V>
struct SinCos {
  V sin, cos;
};

enum class SineError {
  kAbsolute,  // about 5e-7, however small the sine is
  kCoarse,    // near an angle of zero, also within 3e-5 of the sine; one more instruction
  kFine,      // near an angle of zero, also within 1e-6 of the sine; five more
};

template <SineError kError, class V>
JAXKERN_INLINE SinCos<V> sin_cos(V angle) {
#ifdef __CUDA_ARCH__
  float sin = __sinf(angle);
  if constexpr (kError == SineError::kCoarse) {
    sin = fabsf(angle) < 0.012f ? angle : sin;
  } else if constexpr (kError == SineError::kFine) {
    const float square = angle * angle;
    const float series = fmaf(angle * square, fmaf(square, 8.2645475e-3f, -0.16666135f), angle);
    sin = square < 0.25f ? series : sin;
  }
  return {sin, __cosf(angle)};
#else
  // Take away the nearest multiple of pi. Its high part has few bits, so that product is exact.
  constexpr float kRounder = 0x1.8p23f, kPiHigh = 3.140625f, kPiLow = 9.6765359e-4f;
  const V multiple = (angle * 0.31830989f + kRounder) - kRounder;
  V r = (angle - multiple * kPiHigh) - multiple * kPiLow;
  // An angle too large to have a phase must still give a bounded result.
  constexpr float kLimit = 1.5707964f;
  r = r > kLimit ? V{} + kLimit : r;
  r = r < -kLimit ? V{} - kLimit : r;
  const V q = r * r;  // minimax polynomials on [-pi/2, pi/2]
  const V odd = ((2.6089325e-6f * q - 1.9811113e-4f) * q + 8.3330882e-3f) * q - 0.16666660f;
  const V even = ((2.3194384e-5f * q - 1.3855927e-3f) * q + 4.1663989e-2f) * q - 0.49999932f;
  return {r + r * q * odd, 1.0f + q * even};
#endif
}

}  // namespace jaxkern
