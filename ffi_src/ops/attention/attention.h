// A stream's step of sliding-window attention. It has a CUDA kernel only.
#pragma once

#include "jaxkern/platform.h"
#include "ops/history/slot.h"

namespace jaxkern {

// The query of the chunk's step t sees the window's steps t to t + kept, within the bounds. The
// kept steps are a ring. Each holds a step's keys and then its values, and the clock says which is
// the oldest.
struct RingAttentionArgs {
  static constexpr int kMostHeadBytes = 512;  // which a warp loads at once

  DType dtype;
  Slot slot;
  int heads, key_heads;  // adjacent heads of q share one of k and v
  int depth;             // a head's elements, which fill a multiple of 16 bytes
  float scale;
  Matrix q, k, v, y;  // [rows, steps, heads * depth]

  JAXKERN_INLINE int oldest(int64_t row) const {
    return clamp(slot.read_clock(row, kOldestReading), 0, slot.kept - 1);
  }

  // Where the ring holds one of the kept steps.
  JAXKERN_INLINE int place(int oldest, int step) const {
    return oldest + step - (oldest + step >= slot.kept) * slot.kept;
  }
};

void ring_attention(Executor, const RingAttentionArgs&);

}  // namespace jaxkern
