// Splits float32 operands into two bfloat16 each, for a sum over time.
//
// Tensor cores read TF32 only along the sum, and signals have their channels contiguous. But they
// read bfloat16 either way, and high × high + high × low + low × high keeps about 16 bits of each
// operand, where TF32 keeps 11.
#pragma once

#include "ops/conv/conv.h"

namespace jaxkern::sm90 {

// The same call on copies in the workspace, whose batch is all the high parts and then all the low.
WeightGradientArgs split_into_high_and_low(Executor, WeightGradientArgs);

}  // namespace jaxkern::sm90
