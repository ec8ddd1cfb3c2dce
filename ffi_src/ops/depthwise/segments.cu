// A warp takes 32 steps, and scans all the ids that their windows reach. Latency bounds it.
#include "jaxkern/cuda/launch.cuh"
#include "jaxkern/divisor.h"
#include "ops/depthwise/segments.h"

namespace jaxkern::depthwise {
namespace {

constexpr int kThreads = 256;
constexpr int kAhead = 4;  // loads that are in flight together

struct Scan {
  const int32_t* ids;
  TapMask* dropped;
  int steps, taps, before, after;  // the last two are how far a window reaches
  Divisor<uint32_t> dilation, blocks_per_clip;
};

__device__ __forceinline__ TapMask first_taps(int count) {
  return count < 64 ? (TapMask{1} << count) - 1 : ~TapMask{0};
}

__global__ void __launch_bounds__(kThreads) scan_kernel(const __grid_constant__ Scan scan) {
  const auto [entry, block] = scan.blocks_per_clip.divide(blockIdx.x);
  const int32_t* const ids = scan.ids + int64_t{entry} * scan.steps;
  const int step = block * kThreads + threadIdx.x, lane = threadIdx.x % kWarp;
  const int first = max(step - lane - max(scan.before, 0), 0) + 1;
  const int last = min(step - lane + kWarp - 1 + max(scan.after, 0), scan.steps - 1);

  // Of the step's segment, if its window could reach that far.
  int start = step - DepthwiseArgs::kMostSpan, end = step + DepthwiseArgs::kMostSpan;
#pragma unroll 1
  for (int base = first; base <= last; base += kAhead * kWarp) {
    bool starts_segment[kAhead];
#pragma unroll
    for (int i = 0; i < kAhead; ++i) {
      const int at = base + i * kWarp + lane;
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
    const int distance = max(boundary - step + scan.before, 0);
    const int count = scan.dilation.divide(distance + scan.dilation.value() - 1).quotient;
    return first_taps(min(count, scan.taps));
  };
  if (step >= scan.steps) return;
  scan.dropped[int64_t{entry} * scan.steps + step] =
      taps_before(start) | (first_taps(scan.taps) & ~taps_before(end));
}

}  // namespace

const TapMask* find_dropped_taps(Executor stream, DepthwiseArgs& args) {
  if (!args.segment_ids || args.x_steps == 0) return nullptr;
  const Window& w = args.window;
  const int64_t blocks = ceil_div(args.x_steps, kThreads);
  const Scan scan{args.segment_ids,
                  args.workspace.take<TapMask>(args.batch * args.x_steps),
                  int(args.x_steps),
                  int(w.taps),
                  int(w.before),
                  int((w.taps - 1) * w.dilation - w.before),
                  Divisor<uint32_t>(w.dilation),
                  Divisor<uint32_t>(blocks)};
  launch(scan_kernel, {args.batch * blocks, kThreads}, stream, scan);
  return scan.dropped;
}

}  // namespace jaxkern::depthwise
