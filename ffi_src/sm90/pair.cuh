// Two adjacent elements in registers, of any dtype that tensor cores read.
#pragma once

#include "jaxkern/cuda/launch.cuh"
#include "sm90/element.cuh"

namespace jaxkern::sm90 {

__device__ __forceinline__ float round_to_tf32(float x) {
  uint32_t bits;
  asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(bits) : "f"(x));
  return bit_cast<float>(bits);
}

template <class T>
struct Pair {
  uint32_t bits;

  __device__ __forceinline__ static Pair of(float low, float high) {
    return {Element<T>::pack(low, high)};
  }
  __device__ __forceinline__ static Pair operand(float low, float high) { return of(low, high); }
  __device__ __forceinline__ float2 floats() const { return Element<T>::unpack(bits); }
};

template <>
struct alignas(8) Pair<float> {
  float2 values;

  __device__ __forceinline__ static Pair of(float low, float high) { return {{low, high}}; }

  // For a product, which would truncate them to TF32.
  __device__ __forceinline__ static Pair operand(float low, float high) {
    return of(round_to_tf32(low), round_to_tf32(high));
  }
  __device__ __forceinline__ float2 floats() const { return values; }
};

}  // namespace jaxkern::sm90
