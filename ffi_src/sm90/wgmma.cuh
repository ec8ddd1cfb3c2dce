// The tensor cores' asynchronous product of two operands in shared memory.
#pragma once

#include <cute/arch/mma_sm90.hpp>
#include <utility>

#include "cuda/hopper/tiles.h"

namespace jaxkern::hopper {

using cute::SM90::GMMA::Major;  // which axis of an operand is contiguous: K, or else M or N

struct alignas(1024) Box {  // the swizzle repeats every 1024 bytes
  char bytes[kBoxBytes];
};

// One instruction sums over this many bytes of a line.
inline constexpr int kSliceBytes = 32;

// How wgmma finds the operand that starts at a box.
template <Major kMajor>
class Descriptor {
 public:
  __device__ __forceinline__ explicit Descriptor(const Box* box) {
    fields_.bitfield.start_address_ = cute::cast_smem_ptr_to_uint(box) / kUnit;
    fields_.bitfield.leading_byte_offset_ = kBoxBytes / kUnit;
    fields_.bitfield.stride_byte_offset_ = 8 * kLineBytes / kUnit;
    fields_.bitfield.layout_type_ = uint8_t(cute::SM90::GMMA::LayoutType::B128);
  }

  __device__ __forceinline__ Descriptor operator+(int bytes) const {
    Descriptor moved = *this;
    moved.fields_.reg32_[0] += bytes / kUnit;
    return moved;
  }

  // Only 16-bit operands can be other than K-major, and a slice of those is 16 lines.
  __device__ __forceinline__ uint64_t slice(int index) const {
    return (*this + index * (kMajor == Major::K ? kSliceBytes : 16 * kLineBytes)).fields_;
  }

 private:
  static constexpr int kUnit = 16;

  cute::GmmaDescriptor fields_;
};

template <class T>
using CuteType = std::conditional_t<
    std::is_same_v<T, float>, cute::tfloat32_t,
    std::conditional_t<std::is_same_v<T, BFloat16>, cute::bfloat16_t, cute::half_t>>;

// Starts sums = a @ b, plus sums if `keep`, for one box of a and a row of boxes of b.
template <class T, Major kA, Major kB, int kCount>
__device__ __forceinline__ void wgmma(float (&sums)[kCount], Descriptor<kA> a, Descriptor<kB> b,
                                      bool keep) {
  using namespace cute::SM90::GMMA;
  using Shape = cute::Shape<cute::Int<kBox>, cute::Int<2 * kCount>, cute::Int<kBox>>;
  using Instruction = decltype(ss_op_selector<CuteType<T>, CuteType<T>, float, Shape, kA, kB>());
  [&]<int... kIndices>(std::integer_sequence<int, kIndices...>) {
#pragma unroll
    for (int i = 0; i < kLineBytes / kSliceBytes; ++i) {
      Instruction::fma(a.slice(i), b.slice(i), sums[kIndices]...,
                       keep || i > 0 ? ScaleOut::One : ScaleOut::Zero);
    }
  }(std::make_integer_sequence<int, kCount>{});
}

// Keeps the compiler from moving uses of these registers across a wait for wgmma.
template <int kCount>
__device__ __forceinline__ void fence(float (&sums)[kCount]) {
#pragma unroll
  for (float& sum : sums) cute::warpgroup_fence_operand(sum);
}

}  // namespace jaxkern::hopper
