// 1-D convolutions of [batch, steps, channels], and the gradients of their weights. The gradient of
// the signal is a convolution too. They have CUDA kernels only.
#pragma once

#include "jaxkern/dtype.h"
#include "jaxkern/epilogue.h"
#include "jaxkern/platform.h"
#include "jaxkern/workspace.h"

namespace jaxkern {

// Tap k joins step t of y to step u of x where
//
//   u * upsampling = t * stride + k * dilation - before
//
// The stride or the upsampling is 1, and the upsampling shares no factor with the dilation.
struct Window {
  int64_t taps, stride, upsampling, dilation, before;
  bool flipped;  // whether the weights hold the taps last to first

  JAXKERN_INLINE int64_t stored(int64_t tap) const { return flipped ? taps - 1 - tap : tap; }
};

// What a convolution and its weights' gradient have in common.
struct Convolution {
  DType dtype;  // of x and the weights. Products of float32 may be rounded to TF32.
  Window window;
  int64_t batch, x_steps, y_steps, inputs, outputs;
  Matrix x;
};

struct ConvArgs : Convolution {
  Matrix weights;   // [taps, inputs, outputs]
  bool transposed;  // or [taps, outputs, inputs]
  Epilogue out;
};

struct WeightGradientArgs : Convolution {
  Matrix y_cotangent;
  Matrix weights;     // the result, [taps, inputs, outputs]
  bool float_result;  // whether that is float32 rather than `dtype`
  float* bias;        // null, or [upsampling, outputs]: the cotangent's sum over each phase
  Workspace workspace;
};

// On Hopper's tensor cores if the GPU and the operands allow, and otherwise as below.
void conv1d(Executor, const ConvArgs&);
void conv1d_weight_gradient(Executor, const WeightGradientArgs&);

// Slowly, on any GPU. They let a program that was exported for a Hopper run elsewhere.
void conv1d_direct(Executor, const ConvArgs&);
void conv1d_weight_gradient_direct(Executor, const WeightGradientArgs&);

}  // namespace jaxkern
