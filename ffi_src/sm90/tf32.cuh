// 3xTF32: float32 products on tensor cores, which read 11 of each operand's 24 bits.
//
// An operand is split as x = high + low / kLowScale. A product is then high × high, plus a
// correction of high × low + low × high.
#pragma once

#include "jaxkern/portable.h"

namespace jaxkern::sm90 {

// Keeps the low part of a tiny number from underflowing, and that of a huge one from overflowing.
inline constexpr float kLowScale = 1024;

struct Tf32Parts {
  float high, low;
};

__device__ __forceinline__ float to_tf32(float x, bool to_nearest) {
  constexpr uint32_t kDropped = (1 << 13) - 1;
  const uint32_t half = to_nearest ? kDropped / 2 + 1 : 0;
  return isnan(x) ? NAN : bit_cast<float>((bit_cast<uint32_t>(x) + half) & ~kDropped);
}

__device__ __forceinline__ Tf32Parts split_tf32(float x) {
  const bool to_nearest = fabsf(x) < 0x1.ffcp127f;  // the largest must not round to infinity
  const float high = to_tf32(x, to_nearest);
  return {high, to_tf32((x - high) * kLowScale, to_nearest)};
}

// An infinite operand has no finite low part, but the high parts alone then give the right answer.
__device__ __forceinline__ float add_correction(float sum, float correction) {
  return isfinite(correction) ? fmaf(correction, 1 / kLowScale, sum) : sum;
}

}  // namespace jaxkern::sm90
