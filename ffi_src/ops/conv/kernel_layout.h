// Moves the taps of many kernels from their last axis to their first, or back, in one launch.
// Checkpoints have them last, and the convolutions take them first.
#pragma once

#include <span>

#include "jaxkern/platform.h"

namespace jaxkern {

// One array, which has the shape [outer, inner, taps] with its taps last. With them first, it has
// [taps, inner, outer] if `swaps`, and otherwise [taps, outer, inner].
struct KernelMove {
  void *taps_last, *taps_first;
  int64_t outer, inner, taps;
  bool swaps;

  int64_t size() const { return outer * inner * taps; }
};

struct KernelMoves {
  std::span<const KernelMove> moves;
  int element_bytes;  // 2 or 4
  bool to_taps_first;
};

void move_taps(Executor, const KernelMoves&);

}  // namespace jaxkern
