#include <numeric>

#include "jaxkern/call.h"
#include "ops/conv/conv.h"

namespace jaxkern {
namespace {

// `array` must be [entries, lines, columns].
Matrix to_matrix(const Array& array, int64_t entries, int64_t lines, int64_t columns) {
  return {array.shaped({entries, lines, columns}).data, columns, array.shape.stride(-3)};
}

Window take_window(const Call& call, int64_t taps) {
  const auto integer = [&](std::string_view name, int64_t least) {
    const auto value = call.attribute<int64_t>(name);
    require(least <= value && value <= INT32_MAX, name, " is ", value);
    return value;
  };
  const Window window{taps,
                      integer("stride", 1),
                      integer("upsampling", 1),
                      integer("dilation", 1),
                      integer("before", INT32_MIN),
                      call.attribute<bool>("flipped")};
  require(window.stride == 1 || window.upsampling == 1, "stride or upsampling must be 1");
  require(std::gcd(window.upsampling, window.dilation) == 1,
          "upsampling and dilation must share no factor");
  return window;
}

Convolution take_convolution(const Call& call, const Array& x, const Array& weights,
                             const Array& y) {
  Convolution c{x.dtype,        take_window(call, weights.shape.at(-3)),
                x.shape.at(-3), x.shape.at(-2),
                y.shape.at(-2), x.shape.at(-1),
                y.shape.at(-1), {}};
  c.x = to_matrix(x, c.batch, c.x_steps, c.inputs);
  return c;
}

// Operands: x, the weights, the bias if `bias`, then the residual if `residual`. Results: y, then z
// if `save`.
void bind_conv1d(Call& call) {
  const Array x = call.operand("x"), weights = call.operand("the weights").of(x.dtype);
  const Array y = call.result("y");
  ConvArgs args{take_convolution(call, x, weights, y), {}, call.attribute<bool>("transposed"), {}};
  args.weights = args.transposed ? to_matrix(weights, args.window.taps, args.outputs, args.inputs)
                                 : to_matrix(weights, args.window.taps, args.inputs, args.outputs);
  Epilogue& out = args.out;
  out.batch = args.batch, out.m = args.y_steps, out.n = args.outputs;
  out.nonlinearity = take_nonlinearity(call, /*gated=*/false, /*may_be_none=*/true);
  out.float_result = x.dtype == DType::kFloat32;
  const auto like_y = [&](const Array& array) {
    return to_matrix(array.of(x.dtype), out.batch, out.m, out.n);
  };
  out.y = like_y(y);
  if (call.attribute<bool>("bias")) {
    const Array bias = call.operand("bias").shaped({out.n});
    out.float_bias = bias.dtype == DType::kFloat32;
    out.bias[0] = {(out.float_bias ? bias : bias.of(x.dtype)).data, out.n, 0};
  }
  if (call.attribute<bool>("residual")) out.residual = like_y(call.operand("residual"));
  if (call.attribute<bool>("save")) out.z[0] = like_y(call.result("z"));
  conv1d(call.ready(), args);
}

// Operands: x and y's cotangent. Results: the weights' gradient, the bias's if `bias`, then any
// workspace.
void bind_weight_gradient(Call& call) {
  const Array x = call.operand("x"), g = call.operand("y's cotangent").of(x.dtype);
  const Array weights = call.result("the weights' gradient");
  WeightGradientArgs args{take_convolution(call, x, weights, g), {}, {}, false, nullptr, {}};
  args.y_cotangent = to_matrix(g, args.batch, args.y_steps, args.outputs);
  args.float_result = weights.dtype == DType::kFloat32;
  args.weights = to_matrix(args.float_result ? weights : weights.of(x.dtype), args.window.taps,
                           args.inputs, args.outputs);
  if (call.attribute<bool>("bias")) {
    const Array bias = call.result("the bias's gradient").of(DType::kFloat32);
    args.bias = static_cast<float*>(bias.shaped({args.window.upsampling, args.outputs}).data);
  }
  args.workspace = call.workspace(DType::kFloat32);
  conv1d_weight_gradient(call.ready(), args);
}

const Target<bind_conv1d> kConv1d("conv1d", 1);
const Target<bind_weight_gradient> kWeightGradient("conv1d_weight_gradient", 1);

}  // namespace
}  // namespace jaxkern
