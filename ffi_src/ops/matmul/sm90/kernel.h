// Matrix products on Hopper's tensor cores.
#pragma once

#include "cuda/hopper/plan.h"

namespace jaxkern::hopper {

// Needs the current GPU to be a Hopper, aligned lines, and room to copy float32 operands.
bool can_multiply(const MatmulArgs&);

void matmul(Executor, const MatmulArgs&);

// By a given plan, on operands that need no copy.
void multiply(Executor, const MatmulArgs&, Plan);

}  // namespace jaxkern::hopper
