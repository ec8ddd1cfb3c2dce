// The tensor cores' product of operands in one warp's registers: 16 by 16, times 16 by 8.
//
// With g = lane / 4 and q = lane % 4, a register holds columns 2q and 2q + 1 of row g in a square
// of 8 by 8. The left operand's squares go down and then across. The right operand's two are
// transposed. The sums are two such pairs of floats, for rows g and g + 8.
#pragma once

#include <cute/arch/mma_sm80.hpp>
#include <cute/container/array.hpp>

#include "jaxkern/cuda/launch.cuh"
#include "sm90/element.cuh"

namespace jaxkern::sm90 {

using MmaA = uint32_t[4];
using MmaB = uint32_t[2];
using MmaSums = float[4];

// sums += a @ b, for operands of the 16-bit type H.
template <class H>
__device__ __forceinline__ void mma(MmaSums& sums, const MmaA& a, const MmaB& b) {
  using Instruction =
      std::conditional_t<std::is_same_v<H, BFloat16>, cute::SM80_16x8x16_F32BF16BF16F32_TN,
                         cute::SM80_16x8x16_F32F16F16F32_TN>;
  Instruction::fma(sums[0], sums[1], sums[2], sums[3], a[0], a[1], a[2], a[3], b[0], b[1], sums[0],
                   sums[1], sums[2], sums[3]);
}

// The same over 8 terms in TF32, to which it truncates them. `a` is laid out as sums are, and `b`
// has rows 2q and 2q + 1 of column g.
__device__ __forceinline__ void mma_tf32(MmaSums& sums, const MmaSums& a, const MmaB& b) {
  const auto bits = [&](int i) { return bit_cast<uint32_t>(a[i]); };
  cute::SM80_16x8x8_F32TF32TF32F32_TN::fma(sums[0], sums[1], sums[2], sums[3], bits(0), bits(2),
                                           bits(1), bits(3), b[0], b[1], sums[0], sums[1], sums[2],
                                           sums[3]);
}

// Two floats as a sum of kParts pairs of H, each of which is what the ones before it rounded off.
template <class H, int kParts>
__device__ __forceinline__ cute::array<uint32_t, kParts> split(float low, float high) {
  cute::array<uint32_t, kParts> parts;
#pragma unroll
  for (uint32_t& part : parts) {
    part = Element<H>::pack(low, high);
    const float2 taken = Element<H>::unpack(part);
    low -= taken.x, high -= taken.y;
  }
  return parts;
}

}  // namespace jaxkern::sm90
