// What code needs in order to be written once for host and device.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

#ifdef __CUDACC__
#define JAXKERN_INLINE __host__ __device__ __forceinline__
// Before a template that is passed host-only and device-only functions alike.
#define JAXKERN_CALLS_ANY _Pragma("nv_exec_check_disable")
#else
#define JAXKERN_CALLS_ANY
#define JAXKERN_INLINE inline
#endif

#if defined(__CUDA_ARCH__)
#define JAXKERN_UNROLL _Pragma("unroll")
#define JAXKERN_NO_UNROLL _Pragma("unroll 1")
#elif defined(__CUDACC__)
#define JAXKERN_UNROLL
#define JAXKERN_NO_UNROLL
#else
#define JAXKERN_UNROLL _Pragma("GCC unroll 16")
#define JAXKERN_NO_UNROLL
#endif

namespace jaxkern {

template <class To, class From>
JAXKERN_INLINE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(static_cast<void*>(&to), &from, sizeof(To));
  return to;
}

// a * b + c. On the device it is always fused, so that code paths which repeat a sum agree to the
// bit. The host fuses it where the instruction set can.
template <class A, class B>
JAXKERN_INLINE A mad(A a, B b, A c) {
#ifdef __CUDA_ARCH__
  return fmaf(a, b, c);
#else
  return a * b + c;
#endif
}

template <class A, class B>
JAXKERN_INLINE constexpr A ceil_div(A a, B b) {
  return (a + b - 1) / b;
}

template <class A, class B>
JAXKERN_INLINE constexpr A round_up(A a, B multiple) {
  return ceil_div(a, multiple) * multiple;
}

// By value. The references of std::clamp would put its arguments in a GPU's local memory.
JAXKERN_INLINE constexpr int64_t clamp(int64_t value, int64_t least, int64_t most) {
  return value < least ? least : value > most ? most : value;
}

}  // namespace jaxkern
