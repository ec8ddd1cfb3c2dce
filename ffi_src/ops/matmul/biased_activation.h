// The cotangent of a product's epilogue, y = activation(z) or a gated unit of two z, and in the
// same pass its sums over rows, for the biases in z. It has a CUDA kernel only.
#pragma once

#include "jaxkern/dtype.h"
#include "jaxkern/matrix.h"
#include "jaxkern/nonlinearity.h"
#include "jaxkern/platform.h"

namespace jaxkern {

// The matrices are [batch, m, n], or for the biases float32 [batch, 1, n]. Null results are
// dropped.
struct BiasedActivationArgs {
  DType dtype;
  int64_t batch, m, n;
  Nonlinearity nonlinearity;
  Matrix z[2], y_cotangent;
  Matrix z_cotangent[2], bias_cotangent[2];
  float* partial_sums;  // [batch, chunks, sides, n]
  int64_t chunks;       // of rows. At least 1.
};

void biased_activation_cotangent(Executor, const BiasedActivationArgs&);

}  // namespace jaxkern
