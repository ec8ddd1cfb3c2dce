// Adds a cotangent's addend to a block's results, once both are in shared memory.
#pragma once

#include "jaxkern/vector.h"

namespace jaxkern {

// `size` elements, in whole vectors, for thread number `thread` of all the block's `threads`.
template <class T>
__device__ __forceinline__ void add_tile(T* results, const T* addend, int size, int thread,
                                         int threads) {
#pragma unroll 2
  for (int at = thread * Vector<T>::kSize; at < size; at += threads * Vector<T>::kSize) {
    Vector<T> sum = Vector<T>::load(results + at);
    const Vector<T> other = Vector<T>::load(addend + at);
#pragma unroll
    for (int i = 0; i < Vector<T>::kSize; ++i) sum[i] = T(float(sum[i]) + float(other[i]));
    sum.store(results + at);
  }
}

}  // namespace jaxkern
