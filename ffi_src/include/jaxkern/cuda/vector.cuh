// Consecutive elements that move in one load or store.
#pragma once

namespace jaxkern {

template <class T, int kCount = 16 / sizeof(T)>
struct alignas(sizeof(T) * kCount) Vector {
  static constexpr int kSize = kCount;

  T element[kCount];

  __device__ __forceinline__ T& operator[](int i) { return element[i]; }
  __device__ __forceinline__ const T& operator[](int i) const { return element[i]; }

  __device__ __forceinline__ static Vector load(const T* from) {
    return *reinterpret_cast<const Vector*>(from);
  }

  __device__ __forceinline__ void store(T* to) const { *reinterpret_cast<Vector*>(to) = *this; }
};

}  // namespace jaxkern
