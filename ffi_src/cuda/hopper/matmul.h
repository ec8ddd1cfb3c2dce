// Matrix products on Hopper's tensor cores.
#pragma once

#include "common/matmul.h"

namespace jaxkern::hopper {

// Needs the current GPU to be a Hopper, 16-bit operands, and every line aligned to 16 bytes.
bool can_multiply(const MatmulArgs&);

void matmul(Executor, const MatmulArgs&);

}  // namespace jaxkern::hopper
