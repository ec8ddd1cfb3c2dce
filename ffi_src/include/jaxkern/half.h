// 16-bit floats as storage: they convert to and from float (to nearest, ties to even) and have no
// arithmetic of their own. The host conversions are branch-free, so loops over them vectorise.
#pragma once

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#endif

#include "jaxkern/portable.h"

namespace jaxkern {

struct BFloat16 {
  uint16_t bits;

  BFloat16() = default;

  JAXKERN_INLINE explicit BFloat16(float value) {
#ifdef __CUDA_ARCH__
    bits = __bfloat16_as_ushort(__float2bfloat16_rn(value));
#else
    const uint32_t wide = bit_cast<uint32_t>(value);
    bits = value != value ? 0x7fc0 : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
#endif
  }

  JAXKERN_INLINE explicit operator float() const { return bit_cast<float>(uint32_t{bits} << 16); }
};

struct Float16 {
  uint16_t bits;

  Float16() = default;

  JAXKERN_INLINE explicit Float16(float value) {
#ifdef __CUDA_ARCH__
    bits = __half_as_ushort(__float2half_rn(value));
#else
    const uint32_t wide = bit_cast<uint32_t>(value), size = wide & 0x7fffffff;
    const uint32_t normal = (size - kRebias + 0xfff + (size >> 13 & 1)) >> 13;
    // Floats near 0.5 are spaced like float16 subnormals, so the addition does the rounding.
    const uint32_t subnormal = bit_cast<uint32_t>(bit_cast<float>(size) + 0.5f) & 0x7ff;
    const uint32_t finite = size < kRebias + (1 << 23) ? subnormal : normal;
    const uint32_t overflow = size > 0x7f800000 ? 0x7e00 : 0x7c00;
    bits = (wide >> 16 & 0x8000) | (finite < 0x7c00 ? finite : overflow);
#endif
  }

  JAXKERN_INLINE explicit operator float() const {
#ifdef __CUDA_ARCH__
    return __half2float(__ushort_as_half(bits));
#else
    const int32_t size = bits & 0x7fff;
    const uint32_t normal = (size << 13) + (size < 0x7c00 ? kRebias : 2 * kRebias);
    const uint32_t subnormal = bit_cast<uint32_t>(float(size) * 0x1p-24f);
    return bit_cast<float>((bits & 0x8000u) << 16 | (size < 0x400 ? subnormal : normal));
#endif
  }

 private:
  static constexpr uint32_t kRebias = (127 - 15) << 23;  // between the two exponent fields
};

}  // namespace jaxkern
