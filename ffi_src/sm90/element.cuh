// What TMA and wgmma need to know about each element type.
#pragma once

#include <cuda.h>

#include <cute/numeric/numeric_types.hpp>

#include "jaxkern/half.h"

namespace jaxkern::sm90 {

// kMayBeMnMajor is whether wgmma can read it across the sum, and not only along it. The 16-bit
// types also convert two values at a time.
template <class T>
struct Element;

template <>
struct Element<BFloat16> {
  using Cute = cute::bfloat16_t;
  static constexpr auto kTma = CU_TENSOR_MAP_DATA_TYPE_BFLOAT16;
  static constexpr bool kMayBeMnMajor = true;

  __device__ __forceinline__ static uint32_t pack(float low, float high) {
    return bit_cast<uint32_t>(__floats2bfloat162_rn(low, high));
  }
  __device__ __forceinline__ static float2 unpack(uint32_t bits) {
    return {bit_cast<float>(bits << 16), bit_cast<float>(bits & 0xffff0000)};
  }
};

template <>
struct Element<Float16> {
  using Cute = cute::half_t;
  static constexpr auto kTma = CU_TENSOR_MAP_DATA_TYPE_FLOAT16;
  static constexpr bool kMayBeMnMajor = true;

  __device__ __forceinline__ static uint32_t pack(float low, float high) {
    return bit_cast<uint32_t>(__floats2half2_rn(low, high));
  }
  __device__ __forceinline__ static float2 unpack(uint32_t bits) {
    return __half22float2(bit_cast<__half2>(bits));
  }
};

template <>
struct Element<float> {
  using Cute = cute::tfloat32_t;
  static constexpr auto kTma = CU_TENSOR_MAP_DATA_TYPE_FLOAT32;
  static constexpr bool kMayBeMnMajor = false;
};

// A float that TMA rounds to TF32 as it loads, where wgmma would truncate it.
struct RoundedToTf32 {
  float value;
};

template <>
struct Element<RoundedToTf32> {
  static constexpr auto kTma = CU_TENSOR_MAP_DATA_TYPE_TFLOAT32;
};

}  // namespace jaxkern::sm90
