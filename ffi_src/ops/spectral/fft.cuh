// Fourier transforms of one thread's registers. Their loops unroll, so every twiddle is a constant.
//
// Each is a symmetric matrix, and so its own transpose. As in JAX, a transpose does not conjugate.
#pragma once

#include <array>
#include <numbers>

#include "jaxkern/cuda/launch.cuh"

namespace jaxkern::spectral {

struct alignas(8) Complex {
  float re, im;

  __device__ Complex operator+(Complex z) const { return {re + z.re, im + z.im}; }
  __device__ Complex operator-(Complex z) const { return {re - z.re, im - z.im}; }
  __device__ Complex operator*(float x) const { return {re * x, im * x}; }
  __device__ Complex operator*(Complex z) const {
    return {fmaf(re, z.re, -im * z.im), fmaf(re, z.im, im * z.re)};
  }
  __device__ Complex conjugate() const { return {re, -im}; }
  __device__ Complex times_minus_i() const { return {im, -re}; }
};

// a * x + b
__device__ __forceinline__ Complex mad(Complex a, float x, Complex b) {
  return {fmaf(a.re, x, b.re), fmaf(a.im, x, b.im)};
}

// exp(-2 pi i k / n), by its Taylor series, which a compiler can sum.
constexpr Complex root_of_unity(int k, int n) {
  const double angle = 2 * std::numbers::pi * (2 * (k % n) > n ? k % n - n : k % n) / n;
  double cosine = 0, sine = 0, term = 1;
  for (int order = 0; order < 26; order += 2) {
    cosine += term, term *= angle / (order + 1);
    sine += term, term *= -angle / (order + 2);
  }
  return {float(cosine), float(-sine)};
}

template <int kN>
constexpr std::array<Complex, kN> roots_of_unity() {
  std::array<Complex, kN> roots{};
  for (int k = 0; k < kN; ++k) roots[k] = root_of_unity(k, kN);
  return roots;
}

// Straight from the definition. Inputs and outputs pair up with their mirror images.
template <int kN>
__device__ __forceinline__ void odd_dft(Complex (&v)[kN]) {
  constexpr auto kRoots = roots_of_unity<kN>();
  const Complex first = v[0];
  Complex sums[kN / 2 + 1], differences[kN / 2 + 1];
#pragma unroll
  for (int n = 1; 2 * n < kN; ++n) {
    sums[n] = v[n] + v[kN - n], differences[n] = v[n] - v[kN - n];
    v[0] = v[0] + sums[n];
  }
#pragma unroll
  for (int k = 1; 2 * k < kN; ++k) {
    Complex even = mad(sums[1], kRoots[k].re, first), odd = differences[1] * kRoots[k].im;
#pragma unroll
    for (int n = 2; 2 * n < kN; ++n) {
      even = mad(sums[n], kRoots[k * n % kN].re, even);
      odd = mad(differences[n], kRoots[k * n % kN].im, odd);
    }
    v[k] = even - odd.times_minus_i(), v[kN - k] = even + odd.times_minus_i();
  }
}

// Decimation in time, in which a general butterfly is six multiply-adds.
template <int kN>
__device__ __forceinline__ void fft(Complex (&v)[kN]) {
  if constexpr (kN % 2) {
    odd_dft(v);
  } else {
    constexpr int kHalf = kN / 2;
    constexpr auto kRoots = roots_of_unity<kN>();
    Complex even[kHalf], odd[kHalf];
#pragma unroll
    for (int n = 0; n < kHalf; ++n) even[n] = v[2 * n], odd[n] = v[2 * n + 1];
    fft(even), fft(odd);
#pragma unroll
    for (int k = 0; k < kHalf; ++k) {
      if (k == 0 || 2 * k == kHalf) {
        const Complex turned = k ? odd[k].times_minus_i() : odd[k];
        v[k] = even[k] + turned, v[k + kHalf] = even[k] - turned;
      } else {
        v[k] = mad(odd[k].times_minus_i(), -kRoots[k].im, mad(odd[k], kRoots[k].re, even[k]));
        v[k + kHalf] = mad(even[k], 2, v[k] * -1);
      }
    }
  }
}

// Takes the transform of 2 kN real samples, packed two to a complex number, to the real signal's
// own bins 1 to kN - 1. It leaves v[0], which holds the sums of the even and of the odd samples.
template <int kN>
__device__ __forceinline__ void unpack_real(Complex (&v)[kN]) {
  constexpr auto kRoots = roots_of_unity<2 * kN>();
#pragma unroll
  for (int k = 1; 2 * k < kN; ++k) {
    const Complex mirror = v[kN - k].conjugate(), sum = v[k] + mirror;
    const Complex turned = (v[k] - mirror) * Complex{kRoots[k].im / 2, -kRoots[k].re / 2};
    v[k] = mad(sum, 0.5f, turned);
    v[kN - k] = mad(sum, 0.5f, turned * -1).conjugate();
  }
  if constexpr (kN % 2 == 0) v[kN / 2] = v[kN / 2].conjugate();
}

}  // namespace jaxkern::spectral
