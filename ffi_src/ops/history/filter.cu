// A short causal depthwise convolution on a few new steps, as when a language model decodes a
// token.
//
// A thread has 16 bytes of one row's channels. Their history and their weights stay in its
// registers while it takes the chunk's steps in turn. Memory bounds it: the state is read and
// written once.
#include "jaxkern/cuda/launch.cuh"
#include "jaxkern/vector.h"
#include "ops/history/history.h"

namespace jaxkern {
namespace {

constexpr int kThreads = 128;

// The layer's taps are the last of the kTaps. The others are zeros, and so are their steps.
template <class T, int kTaps>
__global__ void __launch_bounds__(kThreads) filter_history_kernel(FilterArgs args) {
  using Unit = Vector<T>;
  const Slot& slot = args.slot;
  const uint64_t index = uint64_t{blockIdx.x} * kThreads + threadIdx.x;
  const uint64_t units = args.width / Unit::kSize;
  const int64_t row = index / units, column = (index - row * units) * Unit::kSize;
  if (row >= slot.rows) return;

  const int idle = kTaps - 1 - slot.kept;
  Unit weights[kTaps] = {}, window[kTaps] = {};
  Unit next = Unit::load(args.chunk.at<T>(row, 0, column));
#pragma unroll
  for (int k = 0; k < kTaps; ++k) {
    if (k < idle) continue;
    weights[k] = Unit::load(static_cast<const T*>(args.weights) + (k - idle) * args.width + column);
    if (k < kTaps - 1) window[k] = Unit::load(slot.state.at<T>(row, k - idle, column));
  }
  float bias[Unit::kSize] = {};
  if (args.bias) {
    const auto load_bias = [&]<class U>(const U* all) {
      const auto loaded = Vector<U, Unit::kSize>::load(all + column);
#pragma unroll
      for (int i = 0; i < Unit::kSize; ++i) bias[i] = float(loaded[i]);
    };
    args.float_bias ? load_bias(static_cast<const float*>(args.bias))
                    : load_bias(static_cast<const T*>(args.bias));
  }
  const Bounds bounds = slot.bounds(row);
#pragma unroll
  for (int k = 0; k < kTaps - 1; ++k) {
    if (!bounds.has(k - idle)) window[k] = {};
  }

#pragma unroll 1
  for (int step = 0; step < slot.steps; ++step) {
    window[kTaps - 1] = bounds.has(slot.kept + step) ? next : Unit{};
    if (step + 1 < slot.steps) next = Unit::load(args.chunk.at<T>(row, step + 1, column));
    float sums[Unit::kSize];
#pragma unroll
    for (int i = 0; i < Unit::kSize; ++i) {
      sums[i] = bias[i];
#pragma unroll
      for (int k = 0; k < kTaps; ++k)
        sums[i] = mad(float(window[k][i]), float(weights[k][i]), sums[i]);
    }
    dispatch_activation(args.activation, [&](auto f) {
#pragma unroll
      for (float& sum : sums) sum = f(sum).value;
    });
    Unit y;
#pragma unroll
    for (int i = 0; i < Unit::kSize; ++i) y[i] = T(sums[i]);
    y.store(args.y.at<T>(row, step, column));
#pragma unroll
    for (int k = 0; k < kTaps - 1; ++k) {
      if (k >= idle) window[k] = window[k + 1];
    }
  }
#pragma unroll
  for (int k = 0; k < kTaps - 1; ++k) {
    if (k >= idle) window[k].store(slot.state.at<T>(row, k - idle, column));
  }
}

}  // namespace

void filter_history(Executor stream, const FilterArgs& args) {
  dispatch_float(args.dtype, [&]<class T>() {
    constexpr int kUsualTaps = 4;
    const auto kernel = args.slot.kept < kUsualTaps
                            ? filter_history_kernel<T, kUsualTaps>
                            : filter_history_kernel<T, FilterArgs::kMostTaps>;
    const int64_t threads = args.slot.rows * args.width / Vector<T>::kSize;
    launch(kernel, {ceil_div(threads, kThreads), kThreads}, stream, args);
  });
}

}  // namespace jaxkern
