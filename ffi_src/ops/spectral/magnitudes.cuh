// The steps from a complex bin to a spectrogram's value, each beside its derivative.
#pragma once

#include <cfloat>

#include "ops/spectral/fft.cuh"
#include "ops/spectral/spectral.h"

namespace jaxkern::spectral {

__device__ __forceinline__ float fast_sqrt(float x) {
  asm("sqrt.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ __forceinline__ float fast_rsqrt(float x) {
  asm("rsqrt.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ __forceinline__ float fast_log2(float x) {
  asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ __forceinline__ float power(const Magnitudes& m, Complex z) {
  return fmaf(z.re, z.re, fmaf(z.im, z.im, m.epsilon));
}

__device__ __forceinline__ float magnitude(const Magnitudes& m, Complex z) {
  return m.is_squared ? power(m, z) : fast_sqrt(power(m, z));
}

// z's cotangent, from its magnitude's. It is 0 on silence. Both powers take the root, since a
// branch would keep the bins from overlapping.
__device__ __forceinline__ Complex magnitude_cotangent(const Magnitudes& m, Complex z, float g) {
  const float p = power(m, z);
  return z.conjugate() * (g * fast_rsqrt(m.is_squared ? 0.25f : p < FLT_MIN ? INFINITY : p));
}

// The logarithm, if there is one. It keeps a NaN.
__device__ __forceinline__ float compress(const Magnitudes& m, float x) {
  const float logarithm = std::numbers::ln2_v<float> * fast_log2(x < m.log_floor ? m.log_floor : x);
  return m.log_floor ? logarithm : x;
}

// The derivative of that logarithm, from its result. If there is none, a result of 0 gives 1.
class LogSlope {
 public:
  // The margin lets any logarithm of the floor count as such, however it was rounded.
  explicit LogSlope(float floor) : least_(std::log(floor ? floor : FLT_MIN)) {
    least_ += 1e-6f * std::max(std::abs(least_), 1.f);
  }

  __device__ float operator()(float y) const { return __expf(y <= least_ ? -INFINITY : -y); }

 private:
  float least_;
};

__device__ __forceinline__ Band load_band(const Band* band) {
  return bit_cast<Band>(__ldg(reinterpret_cast<const int2*>(band)));
}

// Bands come from the caller, so they may be anything.
__device__ __forceinline__ Band clamped(Band band, int size) {
  return {int(min(unsigned(band.begin), unsigned(size))),
          int(min(unsigned(band.end), unsigned(size)))};
}

}  // namespace jaxkern::spectral
