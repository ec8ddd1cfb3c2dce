// What TMA and wgmma need to know about each element type.
#pragma once

#include <cuda.h>

#include <cute/numeric/numeric_types.hpp>

#include "jaxkern/cuda/halves.cuh"

namespace jaxkern::sm90 {

// kMayBeMnMajor is whether wgmma can read it across the sum, and not only along it. The 16-bit
// types also convert two values at a time.
template <class T>
struct Element;

template <>
struct Element<BFloat16> : Halves<BFloat16> {
  using Cute = cute::bfloat16_t;
  static constexpr auto kTma = CU_TENSOR_MAP_DATA_TYPE_BFLOAT16;
  static constexpr bool kMayBeMnMajor = true;
};

template <>
struct Element<Float16> : Halves<Float16> {
  using Cute = cute::half_t;
  static constexpr auto kTma = CU_TENSOR_MAP_DATA_TYPE_FLOAT16;
  static constexpr bool kMayBeMnMajor = true;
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
