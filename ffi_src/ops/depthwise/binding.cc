#include "ops/conv/binding.h"

#include "ops/depthwise/depthwise.h"

namespace jaxkern {
namespace {

// Operands: the weights, those of the epilogue and the prologue, then the segment ids if
// `has_segments`.
DepthwiseArgs take_layer(Call& call, const Array& x, const Array& y) {
  const Array weights = call.operand("the weights").of(x.dtype);
  const int64_t taps = weights.shape.at(-3);
  DepthwiseArgs args{take_convolution(call, x, taps, y), {}, {}, {}, nullptr, {}};
  const Window& w = args.window;
  const int64_t period = w.stride * w.upsampling;
  require(args.inputs == args.outputs, "x and y must have the same channels");
  require(0 < taps && taps <= args.kMostTaps, "there are ", taps, " taps");
  require(period <= args.kMostPeriod && std::gcd(period, w.dilation) == 1, "the period is ",
          period);
  require((taps + period) * w.dilation + std::abs(w.before) <= args.kMostSpan &&
              std::max(args.x_steps * w.upsampling, args.y_steps * w.stride) <= args.kMostSteps,
          "too large: ", args.x_steps, " steps, or their window");
  require(args.inputs * w.dilation <= args.kMostPitch, "too large: ", args.inputs, " channels");

  args.weights = {weights.shaped({taps, 1, args.inputs}).data, args.inputs, 0};
  args.out = take_epilogue(call, args, y);
  require(!args.out.z[0].data, "it cannot save the pre-activation");
  args.in = take_prologue(call, args, args.out, call.attribute<bool>("has_snake"));
  if (call.attribute<bool>("has_segments")) {
    require(period == 1 && args.x_steps == args.y_steps,
            "segments need a convolution that keeps the length");
    args.segment_ids = take_integers(call, "the segment ids", args.batch * args.x_steps);
  }
  return args;
}

// Operands: x, then the layer's. Results: y, then a workspace if there are segments.
void bind_depthwise(Call& call) {
  const Array x = call.operand("x");
  DepthwiseArgs args = take_layer(call, x, call.result("y"));
  args.workspace = call.workspace(DType::kFloat32);
  depthwise_conv1d(call.ready(), args);
}

// Operands: x, y's cotangent, then the layer's. Results: the cotangents of those that are live
// among x, the weights, the bias, alpha and beta, then a workspace.
void bind_depthwise_cotangent(Call& call) {
  const Array x = call.operand("x"), g = call.operand("y's cotangent");
  DepthwiseCotangentArgs args{take_layer(call, x, g), {}, {}, {}};
  require(args.out.residual_count == 0, "it takes no residual");
  require(args.in.snake.alpha || !(call.is_live(3) || call.is_live(4)), "there is no Snake");
  const auto take_gradient = [&](int index, const Shape& shape) -> ParameterGradient {
    if (!call.is_live(index)) return {};
    const Array array = call.result("a parameter's cotangent").shaped(shape);
    const bool is_float = array.dtype == DType::kFloat32;
    return {(is_float ? array : array.of(x.dtype)).data, is_float};
  };
  if (call.is_live(0)) {
    args.x_cotangent =
        to_matrix(call.result("x's cotangent").of(x.dtype), args.batch, args.x_steps, args.inputs);
  }
  args.of_weights = take_gradient(1, {args.window.taps, 1, args.inputs});
  for (int row = 0; row < kRowsAfterTaps; ++row) {
    args.of_rows[row] = take_gradient(2 + row, {args.inputs});
  }
  args.workspace = call.workspace(DType::kFloat32);
  depthwise_conv1d_cotangent(call.ready(), args);
}

const Target<bind_depthwise> kDepthwise("depthwise_conv1d", 1);
const Target<bind_depthwise_cotangent> kCotangent("depthwise_conv1d_cotangent", 1);

}  // namespace
}  // namespace jaxkern
