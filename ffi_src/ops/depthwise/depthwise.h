// Depthwise convolutions of [batch, steps, channels]: each channel has a filter of its own. They
// have CUDA kernels only, which run on any GPU from sm_80 on.
#pragma once

#include "ops/conv/conv.h"

namespace jaxkern {

struct DepthwiseArgs : Convolution {
  static constexpr int kMostTaps = 64, kMostPeriod = 256;
  // Of either signal; and the dilation times the taps and period, plus the padding. Kernels count
  // steps in 32 bits.
  static constexpr int kMostSteps = 1 << 30, kMostSpan = 1 << 24;
  static constexpr int kMostPitch = 1 << 25;  // the channels times the dilation

  Matrix weights;  // [1, taps, channels]
  Prologue in;
  Epilogue out;
  // Null, or [batch, steps]. A run of equal ones is a segment, and no tap joins two segments.
  const int32_t* segment_ids;
  Workspace workspace;
};

// Where the gradient of a parameter goes. It has a row of channels, or one for each tap.
struct ParameterGradient {
  void* data;     // null if it is not wanted
  bool is_float;  // whether it is float32 rather than the signal's dtype
};

// The parameters have these rows of sums: one for each tap, as the weights store them, then these.
enum ParameterRow { kBiasRow, kAlphaRow, kBetaRow, kRowsAfterTaps };

// `out.y` holds y's cotangent, and is only read. The epilogue has no residuals.
struct DepthwiseCotangentArgs : DepthwiseArgs {
  Matrix x_cotangent;  // null if it is not wanted
  ParameterGradient of_weights, of_rows[kRowsAfterTaps];

  JAXKERN_INLINE bool has_sums() const {
    return of_weights.data || of_rows[kBiasRow].data || of_rows[kAlphaRow].data ||
           of_rows[kBetaRow].data;
  }

  // Writes one total, unless it is not wanted. A Snake's are those of `ParameterSums`.
  template <class T>
  JAXKERN_INLINE void store_sum(int64_t row, int64_t channel, float sum) const {
    const int64_t after = row - window.taps;
    const ParameterGradient to = after < 0 ? of_weights : of_rows[after];
    if (!to.data) return;
    if (after >= kAlphaRow) {
      const auto k = in.snake.coefficients(channel);
      sum *= after == kAlphaRow ? k.by_alpha : k.by_beta;
    }
    const int64_t at = (after < 0 ? row * inputs : 0) + channel;
    to.is_float ? void(static_cast<float*>(to.data)[at] = sum)
                : void(static_cast<T*>(to.data)[at] = T(sum));
  }
};

void depthwise_conv1d(Executor, const DepthwiseArgs&);
void depthwise_conv1d_cotangent(Executor, const DepthwiseCotangentArgs&);

}  // namespace jaxkern
