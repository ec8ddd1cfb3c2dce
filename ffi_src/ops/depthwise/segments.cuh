// Packed sequences. For each row of y, a tile notes the taps that would reach another segment, as
// the bits of a mask. Their products are skipped rather than multiplied by zero, so NaN stays put.
#pragma once

#include "ops/depthwise/tile.cuh"

namespace jaxkern::depthwise {

__device__ __forceinline__ uint64_t first_bits(int count) {
  return count < 64 ? (uint64_t{1} << count) - 1 : ~uint64_t{0};
}

// Of the row that is `lane()` after the first of these. The warp scans all the ids that they reach.
template <class T>
__device__ __forceinline__ uint64_t scan_segments(const DepthwiseArgs& args, const Plan& plan, const Tile<T>& tile, Span rows) {
  constexpr int kAhead = 4;  // loads that are in flight together
  const int steps = args.x_steps, d = plan.dilation;
  const int32_t* const ids = args.segment_ids + int64_t{tile.entry} * steps;
  const int first_step = tile.y.first_step + rows.first * d, last_step = first_step + (rows.size() - 1) * d;
  const int step = first_step + min(lane(), rows.size() - 1) * d;
  const int last = min(last_step + max((plan.taps - 1) * d - plan.offset, 0), steps - 1);

  int start = step - DepthwiseArgs::kMostSpan, end = step + DepthwiseArgs::kMostSpan;
#pragma unroll 1
  for (int base = max(first_step - max(plan.offset, 0), 0) + 1; base <= last; base += kAhead * kWarp) {
    bool starts_segment[kAhead];
#pragma unroll
    for (int i = 0; i < kAhead; ++i) {
      const int at = base + i * kWarp + lane();
      starts_segment[i] = at <= last && ids[at] != ids[at - 1];
    }
#pragma unroll
    for (int i = 0; i < kAhead; ++i) {
      for (unsigned bits = __ballot_sync(kWholeWarp, starts_segment[i]); bits; bits &= bits - 1) {
        const int boundary = base + i * kWarp + __ffs(bits) - 1;
        boundary <= step ? start = boundary : end = min(end, boundary);
      }
    }
  }
  const auto taps_before = [&](int boundary) {
    return first_bits(min(count_rows(plan, boundary - step + plan.offset), plan.taps));
  };
  return taps_before(start) | (first_bits(plan.taps) & ~taps_before(end));
}

// The whole block calls this.
template <class T>
__device__ __forceinline__ void find_dropped_taps(uint64_t* dropped, const DepthwiseArgs& args,
                                                  const Plan& plan, const Tile<T>& tile, Span rows) {
  const int each = min(ceil_div(rows.size(), kWarps), kWarp);
#pragma unroll 1
  for (int first = rows.first + warp() * each; first < rows.last; first += kWarps * each) {
    const Span mine{first, min(first + each, rows.last)};
    const uint64_t mask = scan_segments(args, plan, tile, mine);
    if (lane() < mine.size()) dropped[first + lane()] = mask;
  }
}

// The whole warp calls this. `dropped` is null if there are no segments.
__device__ __forceinline__ bool drops_any(const uint64_t* dropped, Span rows) {
  if (!dropped) return false;
  uint64_t any = 0;
#pragma unroll 1
  for (int row = rows.first + lane(); row < rows.last; row += kWarp) any |= dropped[row];
  return __any_sync(kWholeWarp, any != 0);
}

}  // namespace jaxkern::depthwise
