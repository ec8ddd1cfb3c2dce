// Batched matrix products with an epilogue. They have CUDA kernels only.
#pragma once

#include "jaxkern/dtype.h"
#include "jaxkern/epilogue.h"
#include "jaxkern/platform.h"
#include "jaxkern/workspace.h"

namespace jaxkern {

// The sums of each side are a @ b[side], from [m, k] and [k, n].
struct MatmulArgs {
  DType dtype;                      // of a and b
  bool highest_precision;           // or else float32 may be rounded to TF32
  bool a_transposed, b_transposed;  // stored as [k, m], and as [n, k]
  int64_t k;
  Matrix a, b[2];
  Epilogue out;
  Workspace workspace;
};

// Shared-memory tiles and exact float32 multiply-adds: any GPU, dtype and alignment.
void matmul_shared(Executor, const MatmulArgs&);

// On Hopper's tensor cores if the GPU and the operands allow, and otherwise as above.
void matmul(Executor, const MatmulArgs&);

}  // namespace jaxkern
