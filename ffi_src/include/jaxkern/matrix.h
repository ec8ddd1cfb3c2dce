// A batch of matrices in memory.
#pragma once

#include "jaxkern/portable.h"

namespace jaxkern {

// Strides are in elements. A matrix that the whole batch shares has a batch stride of 0.
struct Matrix {
  void* data;
  int64_t pitch, batch_stride;

  template <class T>
  JAXKERN_INLINE T* at(int64_t batch, int64_t line, int64_t column) const {
    return static_cast<T*>(data) + batch * batch_stride + line * pitch + column;
  }
};

}  // namespace jaxkern
