// Consecutive elements that move in one load or store.
#pragma once

#include "jaxkern/portable.h"

namespace jaxkern {

template <class T, int kCount = 16 / sizeof(T)>
struct alignas(sizeof(T) * kCount) Vector {
  static constexpr int kSize = kCount;

  T element[kCount];

  JAXKERN_INLINE T& operator[](int i) { return element[i]; }
  JAXKERN_INLINE const T& operator[](int i) const { return element[i]; }

  JAXKERN_INLINE static Vector load(const T* from) {
    return *reinterpret_cast<const Vector*>(from);
  }

  JAXKERN_INLINE void store(T* to) const { *reinterpret_cast<Vector*>(to) = *this; }
};

}  // namespace jaxkern
