// 16 bytes of floats that stay packed in their registers until they are used.
//
// The compiler splits a `Vector` of 16-bit floats as soon as it lands, so that the next load waits
// for it.
#pragma once

#include "jaxkern/cuda/halves.cuh"
#include "jaxkern/vector.h"

namespace jaxkern {

template <class T>
struct Packed : Vector<uint32_t> {
  static constexpr int kCount = 16 / sizeof(T);

  __device__ __forceinline__ static Packed load(const T* from) {
    const uint4 bits = *reinterpret_cast<const uint4*>(from);
    return bit_cast<Packed>(bits);
  }

  __device__ __forceinline__ static Packed of(const float (&values)[kCount]) {
    Packed packed;
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      if constexpr (kCount == kSize) {
        packed[i] = bit_cast<uint32_t>(values[i]);
      } else {
        packed[i] = Halves<T>::pack(values[2 * i], values[2 * i + 1]);
      }
    }
    return packed;
  }

  __device__ __forceinline__ float at(int i) const {
    if constexpr (kCount == kSize) {
      return bit_cast<float>(element[i]);
    } else {
      const float2 pair = Halves<T>::unpack(element[i / 2]);
      return i % 2 ? pair.y : pair.x;
    }
  }

  __device__ __forceinline__ Packed or_zeros(bool is_kept) const {
    Packed result;
#pragma unroll
    for (int i = 0; i < kSize; ++i) result[i] = is_kept ? element[i] : 0;
    return result;
  }

  __device__ __forceinline__ void store(T* to) const {
    __stwb(reinterpret_cast<uint4*>(to), bit_cast<uint4>(*this));  // an assignment may be split
  }
};

}  // namespace jaxkern
