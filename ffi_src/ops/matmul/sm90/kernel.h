// Matrix products on Hopper's tensor cores, and which ones those can take.
#pragma once

#include "ops/matmul/sm90/copies.h"

namespace jaxkern::sm90 {

// It needs aligned lines, sizes that TMA can address, and room to copy float32 operands.
inline bool supports(const MatmulArgs& args) {
  const Epilogue& out = args.out;
  for (const Matrix& matrix : {args.a, args.b[0], args.b[1], out.bias[0], out.bias[1], out.y,
                               out.z[0], out.z[1], out.residuals[0]}) {
    if (widest_unit(matrix.data, 2 * matrix.pitch, 2 * out.n) < 16) return false;
  }
  // TMA's coordinates are 32 bits, and the operands of 3xTF32 are twice as long.
  const int64_t depth = args.k * (args.dtype == DType::kFloat32 ? 2 : 1);
  for (const int64_t size : {out.batch, out.m, out.n, depth}) {
    if (size == 0 || size > INT32_MAX - 4096) return false;
  }
  return plan_copies(args).has_value();
}

void matmul(Executor, const MatmulArgs&);

}  // namespace jaxkern::sm90
