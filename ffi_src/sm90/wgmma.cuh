// The tensor cores' asynchronous product of two operands in shared memory.
#pragma once

#include <utility>

#include "sm90/descriptor.cuh"
#include "sm90/element.cuh"

namespace jaxkern::sm90 {

// Starts sums = a @ b, plus sums if `keep`: 64 rows by 2 * kCount columns, over kSlices slices.
template <class T, int kSlices = kLineBytes / kSliceBytes, Major kA, Major kB, int kCount>
__device__ __forceinline__ void wgmma(float (&sums)[kCount], Descriptor<kA> a, Descriptor<kB> b,
                                      bool keep) {
  static_assert(Element<T>::kMayBeMnMajor || (kA == Major::K && kB == Major::K));
  using namespace cute::SM90::GMMA;
  using Shape = cute::Shape<cute::Int<kBox>, cute::Int<2 * kCount>, cute::Int<kBox>>;
  using Cute = typename Element<T>::Cute;
  using Instruction = decltype(ss_op_selector<Cute, Cute, float, Shape, kA, kB>());
  [&]<int... kIndices>(std::integer_sequence<int, kIndices...>) {
#pragma unroll
    for (int i = 0; i < kSlices; ++i) {
      Instruction::fma(a.slice(i).bits(), b.slice(i).bits(), sums[kIndices]...,
                       keep || i > 0 ? ScaleOut::One : ScaleOut::Zero);
    }
  }(std::make_integer_sequence<int, kCount>{});
}

// One slice of 16-bit elements, with `a` in registers. Those are pairs, laid out as 16 columns of
// sums are. It adds to the sums.
template <class T, Major kB, int kCount>
__device__ __forceinline__ void wgmma(float (&sums)[kCount], const uint32_t (&a)[4],
                                      Descriptor<kB> b) {
  using namespace cute::SM90::GMMA;
  using Shape = cute::Shape<cute::Int<kBox>, cute::Int<2 * kCount>, cute::Int<kBox>>;
  using Cute = typename Element<T>::Cute;
  using Instruction = decltype(rs_op_selector<Cute, Cute, float, Shape, Major::K, kB>());
  [&]<int... kIndices>(std::integer_sequence<int, kIndices...>) {
    Instruction::fma(a[0], a[1], a[2], a[3], b.bits(), sums[kIndices]..., ScaleOut::One);
  }(std::make_integer_sequence<int, kCount>{});
}

// One slice in TF32, with `a` in registers. A thread has rows lane / 4 and 8 more of its warp's 16,
// at step lane % 4 of the sum and then at 4 more.
template <int kCount>
__device__ __forceinline__ void wgmma_tf32(float (&sums)[kCount], const uint2 (&a)[2],
                                           Descriptor<Major::K> b, bool keep) {
  using namespace cute::SM90::GMMA;
  using Shape = cute::Shape<cute::Int<kBox>, cute::Int<2 * kCount>, cute::Int<kBox>>;
  using Instruction = decltype(rs_op_selector<cute::tfloat32_t, cute::tfloat32_t, float, Shape>());
  [&]<int... kIndices>(std::integer_sequence<int, kIndices...>) {
    Instruction::fma(a[0].x, a[0].y, a[1].x, a[1].y, b.bits(), sums[kIndices]...,
                     keep ? ScaleOut::One : ScaleOut::Zero);
  }(std::make_integer_sequence<int, kCount>{});
}

// Keeps the compiler from moving uses of these registers across a wait for wgmma.
template <int kCount>
__device__ __forceinline__ void fence(float (&sums)[kCount]) {
#pragma unroll
  for (float& sum : sums) cute::warpgroup_fence_operand(sum);
}

template <int kBoxes, int kCount>
__device__ __forceinline__ void fence(float (&sums)[kBoxes][kCount]) {
#pragma unroll
  for (auto& box : sums) fence(box);
}

}  // namespace jaxkern::sm90
