// Convolutions on Hopper's tensor cores, and which ones those can take.
#pragma once

#include "ops/conv/conv.h"
#include "sm90/box.h"

namespace jaxkern::sm90 {

// Both kernels need aligned lines, phases that start on a box, and coordinates that fit 32 bits.
inline bool supports(const Convolution& c, std::initializer_list<Matrix> others) {
  const Window& w = c.window;
  if (widest_unit(c.x.data, 2 * c.inputs, 2 * c.outputs) < 16) return false;
  for (const Matrix& matrix : others) {
    if (widest_unit(matrix.data) < 16) return false;
  }
  if ((w.stride > 1 && c.inputs % kBox) || (w.upsampling > 1 && c.outputs % kBox)) return false;
  if (std::min({c.batch, c.x_steps, c.y_steps, c.inputs, c.outputs, w.taps}) == 0) return false;
  const double reach = (w.taps + 2.0 * w.stride * w.upsampling) * w.dilation + std::abs(w.before);
  return std::max({2.0 * c.batch, 1.0 * c.x_steps, c.y_steps + reach, 1.0 * w.stride * c.inputs,
                   2.0 * w.upsampling * c.outputs}) < INT32_MAX - 4096;
}

// Upsampling must give every phase as many steps. TF32 is read only along the sum.
inline bool supports(const ConvArgs& args) {
  const Epilogue& out = args.out;
  return supports(args, {args.weights, out.y, out.z[0], out.bias[0], out.residual}) &&
         args.y_steps % args.window.upsampling == 0 &&
         (args.dtype != DType::kFloat32 || args.transposed);
}

// float32 needs room for a copy of both operands, each of which starts on a line.
inline bool supports(const WeightGradientArgs& args) {
  const int64_t copies = round_up(args.batch * args.x_steps * args.inputs, kLineElements<float>) +
                         args.batch * args.y_steps * args.outputs;
  return supports(args, {args.y_cotangent, args.weights, {args.bias, 0, 0}}) &&
         (args.dtype != DType::kFloat32 || copies <= args.workspace.room<float>());
}

void conv1d(Executor, const ConvArgs&);
void conv1d_weight_gradient(Executor, const WeightGradientArgs&);

}  // namespace jaxkern::sm90
