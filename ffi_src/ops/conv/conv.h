// 1-D convolutions of [batch, steps, channels], and the gradients of their weights. The gradient of
// the signal is a convolution too. They have CUDA kernels only.
#pragma once

#include <span>

#include "jaxkern/dtype.h"
#include "jaxkern/epilogue.h"
#include "jaxkern/platform.h"
#include "jaxkern/workspace.h"
#include "ops/members.h"
#include "ops/snake/activation.h"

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
  int64_t groups = 1;  // equal parts of the channels. An output reads only its own group's inputs.

  JAXKERN_INLINE int64_t group_inputs() const { return inputs / groups; }
  JAXKERN_INLINE int64_t group_outputs() const { return outputs / groups; }
};

struct InputSnake {
  const float *alpha, *beta;  // one for each input, or null for no Snake
  bool log_scale;

  JAXKERN_INLINE SnakeCoefficients<float> coefficients(int64_t input) const {
    return make_coefficients(alpha[input], beta[input], log_scale);
  }
};

// What x passes through before the products: an activation or a Snake, whose result is rounded to
// x's dtype. Steps past the lengths then become zeros, and so does the padding.
struct Prologue {
  Activation activation;
  InputSnake snake;
  const int32_t* lengths;  // null, or the steps of each entry

  JAXKERN_INLINE bool exists() const { return activation || snake.alpha || lengths; }
};

// The sums are multiplied by the activation's slope at `primal`, rounded to x's dtype, before the
// epilogue. That makes them the gradient of another layer's input, ahead of its activation.
struct Slope {
  Activation activation;
  Matrix primal;  // like y
};

// Zero if there is no bias, or past its end.
template <class T>
JAXKERN_INLINE float bias_at(const Epilogue& out, int column) {
  const Matrix& bias = out.bias[0];
  if (!bias.data || column >= out.n) return 0;
  return out.float_bias ? *bias.at<float>(0, 0, column) : float(*bias.at<T>(0, 0, column));
}

struct ConvArgs : Convolution {
  Matrix weights;   // [taps, a group's inputs, outputs]
  bool transposed;  // or [taps, outputs, a group's inputs]
  Prologue in;
  Slope slope;
  Epilogue out;
};

// The weights in the order that tensor cores read them: [chunks, columns, width]. A chunk is 16
// bytes of inputs at one tap. The taps vary fastest, and zeros fill the last round of chunks.
struct PackedWeights {
  static constexpr int kRoundChunks = 6;  // those of the products that start together

  const void* data;
  int chunks, columns, width;

  // Of every 8 columns of sums, lane q of each four holds 2q and 2q + 1. The outputs are shuffled
  // so that it holds `width` adjacent ones, or fewer in a last group that is not full.
  JAXKERN_INLINE int column(int output) const {
    const int first = output - output % (4 * width), left = (columns - first) / 4;
    const int held = left < width ? left : width;
    const int q = (output - first) / held, i = (output - first) % held;
    return first + i / 2 * 8 + 2 * q + i % 2;
  }
};

// Its Snake is anti-aliased, and ends at the epilogue's lengths. It has no stride, upsampling or
// activation.
struct AntiAliasConvArgs : Convolution {
  PackedWeights weights;
  Epilogue out;
  InputSnake snake;
  SnakeFilters filters;  // at ratio 2, with 12 taps
};

// Two layers whose middle signal is never stored, so `first.out.y` and `second.x` are null. Neither
// has a stride, upsampling, groups or an activation in its epilogue. The first has only a bias
// there. The second has one tap, and one residual.
struct ResidualUnitArgs {
  static constexpr int kMostMiddleChannels = 192;

  ConvArgs first, second;
};

struct WeightGradientArgs : Convolution {
  Matrix y_cotangent;
  Matrix weights;     // the result, [taps, a group's inputs, outputs]
  bool float_result;  // whether that is float32 rather than `dtype`
  float* bias;        // null, or [upsampling, outputs]: the cotangent's sum over each phase
  Workspace workspace;
  Activation input_activation;  // as in `Prologue`
};

// On Hopper's tensor cores if the GPU and the operands allow, and otherwise as below. The members
// of one call may share a launch.
void conv1d(Executor, std::span<const ConvArgs>);
void conv1d(Executor, std::span<const AntiAliasConvArgs>);
void conv1d(Executor, const ResidualUnitArgs&);
void conv1d_weight_gradient(Executor, const WeightGradientArgs&);

// Slowly, on any GPU. They let a program that was exported for a Hopper run elsewhere.
void conv1d_direct(Executor, const ConvArgs&);
void conv1d_direct(Executor, const AntiAliasConvArgs&);
void conv1d_direct(Executor, const ResidualUnitArgs&);
void conv1d_weight_gradient_direct(Executor, const WeightGradientArgs&);

}  // namespace jaxkern
