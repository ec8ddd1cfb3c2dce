#include <numeric>

#include "jaxkern/call.h"
#include "ops/conv/conv.h"
#include "ops/snake/binding.h"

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

Convolution take_convolution(const Call& call, const Array& x, int64_t taps, const Array& y) {
  Convolution c{x.dtype,        take_window(call, taps), x.shape.at(-3), x.shape.at(-2),
                y.shape.at(-2), x.shape.at(-1),          y.shape.at(-1), {}};
  c.x = to_matrix(x, c.batch, c.x_steps, c.inputs);
  return c;
}

const int32_t* take_lengths(Call& call, const Convolution& c) {
  const Array lengths = call.operand("lengths").of(DType::kInt32).shaped({c.batch});
  return static_cast<const int32_t*>(lengths.data);
}

// Operands: the bias if `bias`, the residual if `residual`, `addends` more of those, then the
// lengths if `has_lengths`. Results after y: z if `save`.
Epilogue take_epilogue(Call& call, const Convolution& c, const Array& y) {
  Epilogue out{};
  out.batch = c.batch, out.m = c.y_steps, out.n = c.outputs;
  out.nonlinearity = take_nonlinearity(call, /*gated=*/false, /*may_be_none=*/true);
  out.float_result = c.dtype == DType::kFloat32;
  out.scale = call.attribute<float>("scale", 1);
  const auto like_y = [&](const Array& array) {
    return to_matrix(array.of(c.dtype), out.batch, out.m, out.n);
  };
  out.y = like_y(y);
  if (call.attribute<bool>("bias")) {
    const Array bias = call.operand("bias").shaped({out.n});
    out.float_bias = bias.dtype == DType::kFloat32;
    out.bias[0] = {(out.float_bias ? bias : bias.of(c.dtype)).data, out.n, 0};
  }
  const auto addends = call.attribute<int64_t>("addends", 0);
  require(0 <= addends && addends < Epilogue::kMostResiduals, "addends is ", addends);
  out.residual_count = call.attribute<bool>("residual") + addends;
  for (int r = 0; r < out.residual_count; ++r) out.residuals[r] = like_y(call.operand("residual"));
  if (call.attribute<bool>("has_lengths", false)) out.lengths = take_lengths(call, c);
  if (call.attribute<bool>("save")) out.z[0] = like_y(call.result("z"));
  return out;
}

InputSnake take_snake(Call& call, const Convolution& c) {
  const auto parameter = [&](std::string_view name) {
    return static_cast<float*>(call.operand(name).of(DType::kFloat32).shaped({c.inputs}).data);
  };
  return {parameter("alpha"), parameter("beta"), call.attribute<bool>("log_scale")};
}

// Operands: any Snake's alpha and beta, then x's lengths if `has_input_lengths`. Without those, a
// Snake ends at y's.
Prologue take_prologue(Call& call, const Convolution& c, const Epilogue& out, bool has_snake) {
  Prologue in{take_activation(call, "input_"), {}, nullptr};
  require(!(has_snake && in.activation), "x can have only one activation");
  if (has_snake) in.snake = take_snake(call, c), in.lengths = out.lengths;
  if (call.attribute<bool>("has_input_lengths", false)) in.lengths = take_lengths(call, c);
  return in;
}

// Operands: the primal, if there is a `slope_activation`.
Slope take_slope(Call& call, const Convolution& c) {
  const Activation activation = take_activation(call, "slope_");
  if (!activation) return {};
  return {activation, to_matrix(call.operand("primal").of(c.dtype), c.batch, c.y_steps, c.outputs)};
}

// Operands: x and the weights, then those of the epilogue, the prologue and the slope. Each line of
// the weights ends in `spare` zeros.
template <bool kHasSnake>
void bind_conv1d(Call& call) {
  const Array x = call.operand("x"), weights = call.operand("the weights").of(x.dtype);
  const Array y = call.result("y");
  const Convolution c = take_convolution(call, x, weights.shape.at(-3), y);
  const bool transposed = call.attribute<bool>("transposed");
  const auto spare = call.attribute<int64_t>("spare", 0);
  require(0 <= spare && spare <= INT32_MAX, "spare is ", spare);
  const Epilogue out = take_epilogue(call, c, y);
  const ConvArgs args{c,
                      transposed ? to_matrix(weights, c.window.taps, c.outputs, c.inputs + spare)
                                 : to_matrix(weights, c.window.taps, c.inputs, c.outputs + spare),
                      transposed,
                      take_prologue(call, c, out, kHasSnake),
                      take_slope(call, c),
                      out};
  conv1d(call.ready(), args);
}

// Operands: x, the packed weights, the epilogue's, then alpha and beta.
void bind_anti_alias_conv1d(Call& call) {
  const Array x = call.operand("x"), weights = call.operand("the weights").of(x.dtype);
  const Array y = call.result("y");
  const auto taps = call.attribute<int64_t>("taps"), columns = weights.shape.at(-2);
  require(taps > 0 && taps <= weights.size() && weights.size() <= INT32_MAX, "taps is ", taps);
  const Convolution c = take_convolution(call, x, taps, y);
  const int width = 16 / size_of(x.dtype);
  const int64_t chunks = round_up(ceil_div(c.inputs, width) * taps, PackedWeights::kRoundChunks);
  require(columns >= c.outputs && columns % 8 == 0, "the weights have ", columns, " columns");
  const AntiAliasConvArgs args{
      c,
      {weights.shaped({chunks, columns, width}).data, int(chunks), int(columns), width},
      take_epilogue(call, c, y),
      take_snake(call, c),
      take_filters(call)};
  require(!args.out.lengths ||
              (c.x_steps == c.y_steps && c.window.stride == 1 && c.window.upsampling == 1),
          "lengths need a convolution that keeps the length");
  require(args.filters.can_stream() && args.filters.up.ratio == 2,
          "the filters must have 12 taps at ratio 2");
  conv1d(call.ready(), args);
}

// Operands: x and y's cotangent. Results: the weights' gradient, the bias's if `bias`, then any
// workspace.
void bind_weight_gradient(Call& call) {
  const Array x = call.operand("x"), g = call.operand("y's cotangent").of(x.dtype);
  const Array weights = call.result("the weights' gradient");
  WeightGradientArgs args{take_convolution(call, x, weights.shape.at(-3), g),
                          {},
                          {},
                          false,
                          nullptr,
                          {},
                          take_activation(call, "input_")};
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

const Target<bind_conv1d<false>> kConv1d("conv1d", 1);
const Target<bind_conv1d<true>> kSnakeConv1d("snake_conv1d", 1);
const Target<bind_anti_alias_conv1d> kAntiAliasConv1d("anti_alias_snake_conv1d", 1);
const Target<bind_weight_gradient> kWeightGradient("conv1d_weight_gradient", 1);

}  // namespace
}  // namespace jaxkern
