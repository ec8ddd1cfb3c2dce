// Batched matrix products with an epilogue. They have CUDA kernels only.
//
//   plain  z[0] = a @ b[0] + bias[0]    y = activation(z[0])
//   gated  z[i] = a @ b[i] + bias[i]    y = z[0] * activation(z[1])
#pragma once

#include <span>

#include "common/activations.h"
#include "common/dtype.h"
#include "common/platform.h"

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

struct MatmulArgs {
  DType dtype;                    // of a and b
  bool float_result, float_bias;  // whether y and z, or the biases, are float32 instead
  bool highest_precision;         // or else float32 may be rounded to TF32
  int64_t batch, m, n, k;
  bool a_transposed, b_transposed;  // stored as [k, m], and as [n, k]
  bool gated;
  Activation activation;
  Matrix a, b[2], y;
  Matrix bias[2], z[2];  // null if there is no bias, or if z is not wanted
  std::span<float> workspace;

  JAXKERN_INLINE int sides() const { return gated ? 2 : 1; }

  template <class T>
  JAXKERN_INLINE float load_bias(int side, int64_t entry, int64_t column) const {
    if (!bias[side].data || column >= n) return 0;
    return float_bias ? *bias[side].at<float>(entry, 0, column)
                      : float(*bias[side].at<T>(entry, 0, column));
  }
};

// Shared-memory tiles and exact float32 multiply-adds: any GPU, dtype and alignment.
void matmul_shared(Executor, const MatmulArgs&);

// On Hopper's tensor cores if the GPU and the operands allow, and otherwise as above.
void matmul(Executor, const MatmulArgs&);

}  // namespace jaxkern
