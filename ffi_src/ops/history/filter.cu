// A short causal depthwise convolution on a few new steps, as when a language model decodes a
// token.
//
// A thread has 16 bytes of one row's channels. Their history and their weights stay in its
// registers while it takes the chunk's steps in turn. Memory bounds it: the state is read and
// written once.
#include "jaxkern/cuda/launch.cuh"
#include "jaxkern/divisor.h"
#include "ops/history/history.h"
#include "ops/history/packed.cuh"

namespace jaxkern {
namespace {

constexpr int kThreads = 128;

// The layer's taps are the last of the kTaps. The others are zeros, and so are their steps.
template <class T, int kTaps>
__global__ void __launch_bounds__(kThreads)
    filter_history_kernel(const __grid_constant__ FilterArgs args, Divisor<uint64_t> units) {
  using Unit = Packed<T>;
  const Slot& slot = args.slot;
  const auto [row, unit] = units.divide(uint64_t{blockIdx.x} * kThreads + threadIdx.x);
  if (row >= slot.rows) return;

  const int64_t column = unit * Unit::kCount;
  const int idle = kTaps - 1 - slot.kept;
  const Bounds bounds = slot.bounds(row);
  const Lease lease = slot.lease(row);
  Unit weights[kTaps], window[kTaps], next = Unit::load(args.chunk.at<T>(row, 0, column));
#pragma unroll
  for (int k = 0; k < kTaps; ++k) {
    const int tap = max(k - idle, 0);
    weights[k] = Unit::load(static_cast<const T*>(args.weights) + tap * args.width + column);
    if (k < kTaps - 1) window[k] = Unit::load(slot.state.at<T>(lease.row, tap, column));
  }
  Vector<float, Unit::kCount> bias{};
  if (args.bias && args.float_bias) {
    bias = bias.load(static_cast<const float*>(args.bias) + column);
  } else if (args.bias) {
    const Unit loaded = Unit::load(static_cast<const T*>(args.bias) + column);
#pragma unroll
    for (int i = 0; i < Unit::kCount; ++i) bias[i] = loaded.at(i);
  }
#pragma unroll
  for (int k = 0; k < kTaps - 1; ++k) {
    weights[k] = weights[k].or_zeros(k >= idle);
    window[k] = window[k].or_zeros(k >= idle && bounds.has(k - idle));
  }

#pragma unroll 1
  for (int step = 0; step < slot.steps; ++step) {
    window[kTaps - 1] = next.or_zeros(bounds.has(slot.kept + step));
    if (step + 1 < slot.steps) next = Unit::load(args.chunk.at<T>(row, step + 1, column));
    float sums[Unit::kCount];
#pragma unroll
    for (int i = 0; i < Unit::kCount; ++i) {
      sums[i] = bias[i];
#pragma unroll
      for (int k = 0; k < kTaps; ++k) sums[i] = mad(window[k].at(i), weights[k].at(i), sums[i]);
    }
    dispatch_activation(args.activation, [&](auto f) {
#pragma unroll
      for (float& sum : sums) sum = f(sum).value;
    });
    Unit::of(sums).store(args.y.at<T>(row, step, column));
#pragma unroll
    for (int k = 0; k < kTaps - 1; ++k) window[k] = window[k + 1].or_zeros(k >= idle);
    if (step + 1 != lease.advance) continue;
#pragma unroll
    for (int k = 0; k < kTaps - 1; ++k) {
      if (k >= idle) window[k].store(slot.state.at<T>(lease.row, k - idle, column));
    }
  }
}

}  // namespace

void filter_history(Executor stream, const FilterArgs& args) {
  dispatch_float(args.dtype, [&]<class T>() {
    constexpr int kUsualTaps = 4;
    const auto kernel = args.slot.kept < kUsualTaps
                            ? filter_history_kernel<T, kUsualTaps>
                            : filter_history_kernel<T, FilterArgs::kMostTaps>;
    const int64_t units = args.width / Packed<T>::kCount;
    launch(kernel, {ceil_div(args.slot.rows * units, kThreads), kThreads}, stream, args,
           Divisor<uint64_t>(units));
  });
}

}  // namespace jaxkern
