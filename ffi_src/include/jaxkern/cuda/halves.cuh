// The two 16-bit floats in a register, which convert together.
#pragma once

#include "jaxkern/half.h"

namespace jaxkern {

template <class T>
struct Halves;

template <>
struct Halves<BFloat16> {
  __device__ __forceinline__ static uint32_t pack(float low, float high) {
    return bit_cast<uint32_t>(__floats2bfloat162_rn(low, high));
  }
  __device__ __forceinline__ static float2 unpack(uint32_t bits) {
    return {bit_cast<float>(bits << 16), bit_cast<float>(bits & 0xffff0000)};
  }
};

template <>
struct Halves<Float16> {
  __device__ __forceinline__ static uint32_t pack(float low, float high) {
    return bit_cast<uint32_t>(__floats2half2_rn(low, high));
  }
  __device__ __forceinline__ static float2 unpack(uint32_t bits) {
    return __half22float2(bit_cast<__half2>(bits));
  }
};

}  // namespace jaxkern
