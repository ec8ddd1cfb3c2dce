// Convolutions on Hopper's tensor cores, and which ones those can take.
#pragma once

#include <array>

#include "ops/conv/conv.h"
#include "ops/snake/sm90/kernel.h"
#include "sm90/box.h"

namespace jaxkern::sm90 {

// All the kernels need aligned lines, phases and groups of y that start on a box, and coordinates
// that fit 32 bits. A box of x may run on into the next phase or group, since it meets zeros past
// the weights' end.
inline bool supports(const Convolution& c, std::initializer_list<Matrix> others) {
  const Window& w = c.window;
  if (widest_unit(c.x.data, 2 * c.group_inputs(), 2 * c.outputs) < 16) return false;
  for (const Matrix& matrix : others) {
    if (widest_unit(matrix.data, 2 * matrix.batch_stride) < 16) return false;
  }
  if ((w.upsampling > 1 || c.groups > 1) && c.group_outputs() % kBox) return false;
  if (std::min({c.batch, c.x_steps, c.y_steps, c.inputs, c.outputs, w.taps}) == 0) return false;
  const double reach = (w.taps + 2.0 * w.stride * w.upsampling) * w.dilation + std::abs(w.before);
  return std::max({2.0 * c.batch, 1.0 * c.x_steps, c.y_steps + reach, 1.0 * w.stride * c.inputs,
                   2.0 * w.upsampling * c.outputs}) < INT32_MAX - 4096;
}

inline bool supports(const Convolution& c, const Matrix& weights, const Epilogue& out) {
  const auto& [first, second, third] = out.residuals;
  return supports(c, {weights, out.y, out.z[0], out.bias[0], first, second, third}) &&
         (out.is_linear() || out.residual_count <= 1);
}

// TF32 is read only along the sum. What follows a clip's length may be NaN, so a box of x must not
// then run on into the next phase.
inline bool supports(const ConvArgs& args) {
  return supports(args, args.weights, args.out) &&
         (!args.in.lengths || args.window.stride == 1 || args.group_inputs() % kBox == 0) &&
         (args.groups == 1 || !args.in.snake.alpha) &&
         (args.dtype != DType::kFloat32 || args.transposed) && args.in.activation.keeps_zero() &&
         (!args.slope.activation ||
          (args.out.is_linear() && !args.in.exists() && supports(args, {args.slope.primal})));
}

// The anti-aliased kernel holds all the channels of a tile, and a table of its slices.
inline constexpr std::array kAntiAliasColumns{32, 48, 64, 96};
inline constexpr int kAntiAliasInputs = 96, kAntiAliasReach = 128, kAntiAliasSlices = 256;

inline bool supports(const AntiAliasConvArgs& args) {
  const Window& w = args.window;
  return supports(args, {const_cast<void*>(args.weights.data), 0, 0}, args.out) && w.stride == 1 &&
         w.upsampling == 1 && !w.flipped && fits_bands(args.filters) && args.out.is_linear() &&
         std::ranges::count(kAntiAliasColumns, args.weights.columns) &&
         args.inputs <= kAntiAliasInputs && (w.taps - 1) * w.dilation <= kAntiAliasReach &&
         args.weights.chunks <= 2 * kAntiAliasSlices &&
         std::max({args.x_steps, args.y_steps, std::abs(w.before)}) < 1 << 29 &&
         args.batch * ceil_div(args.y_steps, kBox) < 1 << 30;
}

// The middle signal is a 16-bit operand in registers. Its activation is a Snake or an ELU, and the
// first layer's must be of the same kind: a Snake, or a named one.
inline constexpr int kUnitOutputs = 256, kUnitReach = 128, kEluUnitChannels = 128;

inline bool supports(const ResidualUnitArgs& args) {
  const auto& [first, second] = args;
  return first.dtype != DType::kFloat32 && !first.transposed && !second.transposed &&
         supports(first) && supports(second) && second.outputs <= kUnitOutputs &&
         (first.window.taps - 1) * first.window.dilation <= kUnitReach &&
         (second.in.snake.alpha
              ? !first.in.activation
              : !first.in.snake.alpha && second.in.activation == Activation::kElu &&
                    first.outputs <= kEluUnitChannels);
}

// The phases of x must start on a box too.
inline bool supports(const WeightGradientArgs& args) {
  return supports(args, {args.y_cotangent, args.weights, {args.bias, 0, 0}}) &&
         (args.window.stride == 1 || args.group_inputs() % kBox == 0) &&
         args.input_activation.keeps_zero();
}

void conv1d(Executor, std::span<const ConvArgs>);
void conv1d(Executor, std::span<const AntiAliasConvArgs>);
void conv1d(Executor, const ResidualUnitArgs&);
void conv1d_weight_gradient(Executor, const WeightGradientArgs&);

}  // namespace jaxkern::sm90
