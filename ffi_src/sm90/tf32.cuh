// float32 operands for tensor cores, which read 11 of their 24 bits, and only along the sum.
//
// An operand that lies the other way is first copied. At the highest precision both are, split as
// x = high + low / kLowScale, with a line of highs and a line of lows in turn.
#pragma once

#include "common/matmul.h"

namespace jaxkern::hopper {

// Keeps the low part of a tiny number from underflowing, and that of a huge one from overflowing.
inline constexpr float kLowScale = 1024;

// An infinite operand has no finite low part, but the high parts alone then give the right answer.
__device__ __forceinline__ float add_correction(float sum, float correction) {
  return isfinite(correction) ? fmaf(correction, 1 / kLowScale, sum) : sum;
}

// How much of the workspace the copies take.
int64_t floats_to_copy(const MatmulArgs&);

// Launches the copies. Returns the same product on them, with what is left of the workspace.
MatmulArgs copy_operands(Executor, MatmulArgs);

}  // namespace jaxkern::hopper
