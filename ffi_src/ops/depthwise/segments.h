// Packed sequences. A first kernel notes, for each step of y, the taps that would reach another
// segment. Their products are then skipped rather than multiplied by zero, so a NaN stays put.
#pragma once

#include "ops/depthwise/depthwise.h"

namespace jaxkern::depthwise {

using TapMask = uint64_t;  // a bit for each tap

// `[batch, steps]` of those masks, in the workspace. Null if there are no segments.
const TapMask* find_dropped_taps(Executor, DepthwiseArgs&);

}  // namespace jaxkern::depthwise
