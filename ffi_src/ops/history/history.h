// A streamed signal's latest steps, which its layers need again with the next chunk. These have
// CUDA kernels only.
#pragma once

#include "ops/conv/conv.h"
#include "ops/history/slot.h"

namespace jaxkern {

// Writes the window, with zeros outside the bounds, and keeps the steps that the next one starts
// with.
struct JoinArgs {
  DType dtype;
  int64_t width;  // elements in a step
  Slot slot;
  Matrix chunk, window;
  bool is_in_place;  // whether the chunk already lies at the window's end
  InputSnake snake;  // that the chunk passes through first, unless it is in place
};

// y = activation(bias + a causal depthwise convolution of that window, which is never stored). It
// has a tap for each kept step, and one more. The slot advances by the whole chunk.
struct FilterArgs {
  static constexpr int kMostTaps = 8;

  DType dtype;
  int64_t width;  // channels, which fill a multiple of 16 bytes
  Slot slot;
  Matrix chunk, y;
  const void *weights, *bias;  // [taps, width], and null or [width]
  bool float_bias;
  Activation activation;
};

// The anti-aliased Snake with ratios of 2 and filters of 12 taps, on a window in which each row's
// clip may begin and end. y has the window's steps from `first` on, with zeros outside the bounds.
struct WindowSnakeArgs {
  static constexpr int kTaps = 12;
  static constexpr int kReach = 5;  // steps to either side, through both filters

  DType dtype;
  int64_t rows, width;
  int window_steps, first, steps;  // the last are y's
  Matrix window, y, clock;
  InputSnake snake;
  float up[kTaps], down[kTaps];  // the first includes the gain

  // The steps that are in both the clip and the window.
  JAXKERN_INLINE Bounds bounds(int64_t row) const {
    const auto read = [&](Reading reading) {
      return int(clamp(*clock.at<const int32_t>(row, 0, reading), 0, window_steps));
    };
    return {read(kBeginReading), read(kEndReading)};
  }
};

void window_snake(Executor, const WindowSnakeArgs&);
void join_history(Executor, const JoinArgs&);
void filter_history(Executor, const FilterArgs&);

}  // namespace jaxkern
