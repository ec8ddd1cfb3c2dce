#include "ops/conv/binding.h"

#include <optional>

#include "ops/conv/kernel_layout.h"
#include "ops/snake/binding.h"

namespace jaxkern {
namespace {

// Operands: the primal, if there is a `slope_activation`.
Slope take_slope(Call& call, const Convolution& c) {
  const Activation activation = take_activation(call, "slope_");
  if (!activation) return {};
  return {activation, to_matrix(call.operand("primal").of(c.dtype), c.batch, c.y_steps, c.outputs)};
}

// Operands after x: the weights, then those of the epilogue, the prologue and the slope. Each line
// of the weights ends in `spare` zeros.
ConvArgs take_layer(Call& call, const Array& x, const Clips& y, bool has_snake) {
  const Array weights = call.operand("the weights").of(x.dtype);
  const Convolution c = take_convolution(call, x, weights.shape.at(-3), y);
  require(c.groups == 1 || c.group_outputs() % 4 == 0, "a group has ", c.group_outputs(),
          " outputs");
  const bool transposed = call.attribute<bool>("transposed");
  const auto spare = call.attribute<int64_t>("spare", 0);
  require(0 <= spare && spare <= INT32_MAX, "spare is ", spare);
  const Epilogue out = take_epilogue(call, c, y, call.attribute<int64_t>("bias_period", 0));
  return {c,
          transposed ? to_matrix(weights, c.window.taps, c.outputs, c.group_inputs() + spare)
                     : to_matrix(weights, c.window.taps, c.group_inputs(), c.outputs + spare),
          transposed,
          take_prologue(call, c, out, has_snake),
          take_slope(call, c),
          out};
}

template <bool kHasSnake>
void bind_conv1d(Call& call) {
  const auto members = take_members(call, [&] {
    const Array x = call.operand("x");
    return take_layer(call, x, take_y(call), kHasSnake);
  });
  conv1d(call.ready(), members);
}

// Operands: x, the rest of the first layer's, then the second's. The names of that one's attributes
// start with "second.".
void bind_residual_unit(Call& call) {
  const Array x = call.operand("x");
  const Clips y = take_y(call);
  const auto channels = call.attribute<int64_t>("middle_channels");
  require(0 < channels && channels <= ResidualUnitArgs::kMostMiddleChannels, "middle_channels is ",
          channels);
  const Array middle{"the middle signal", x.dtype, y.shape.with(-1, channels), nullptr};
  const ConvArgs first = take_layer(call, x, middle, call.attribute<bool>("has_snake"));
  call.set_attribute_prefix("second.");
  const ConvArgs second = take_layer(call, middle, y, call.attribute<bool>("has_snake"));
  for (const ConvArgs* each : {&first, &second}) {
    const Epilogue& out = each->out;
    require(each->window.stride * each->window.upsampling * each->groups == 1 &&
                !each->slope.activation && !out.nonlinearity.activation && !out.z[0].data &&
                !out.bias_period,
            "a unit's layers must be plain, with linear epilogues");
  }
  require(!first.out.residual_count && !first.out.rescales(),
          "the first layer's epilogue can have only a bias");
  require(second.window.taps == 1 && second.window.before == 0 && second.out.residual_count == 1,
          "the second layer must have one tap and one residual");
  conv1d(call.ready(), ResidualUnitArgs{first, second});
}

// Operands: x, the packed weights, the epilogue's, then alpha and beta.
AntiAliasConvArgs take_anti_alias_layer(Call& call) {
  const Array x = call.operand("x"), weights = call.operand("the weights").of(x.dtype);
  const Clips y = take_y(call);
  const auto taps = call.attribute<int64_t>("taps"), columns = weights.shape.at(-2);
  require(taps > 0 && taps <= weights.size() && weights.size() <= INT32_MAX, "taps is ", taps);
  const Convolution c = take_convolution(call, x, taps, y);
  require(c.groups == 1, "groups is ", c.groups);
  const int width = 16 / size_of(x.dtype);
  const int64_t chunks = round_up(ceil_div(c.inputs, width) * taps, PackedWeights::kRoundChunks);
  require(columns >= c.outputs && columns % 8 == 0, "the weights have ", columns, " columns");
  const AntiAliasConvArgs args{
      c,
      {weights.shaped({chunks, columns, width}).data, int(chunks), int(columns), width},
      take_epilogue(call, c, y),
      take_snake(call, c.inputs),
      take_filters(call)};
  require(!args.out.lengths ||
              (c.x_steps == c.y_steps && c.window.stride == 1 && c.window.upsampling == 1),
          "lengths need a convolution that keeps the length");
  require(args.filters.can_stream() && args.filters.up.ratio == 2,
          "the filters must have 12 taps at ratio 2");
  return args;
}

void bind_anti_alias_conv1d(Call& call) {
  const auto members = take_members(call, [&] { return take_anti_alias_layer(call); });
  conv1d(call.ready(), members);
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
                           args.group_inputs(), args.outputs);
  if (call.attribute<bool>("bias")) {
    const Array bias = call.result("the bias's gradient").of(DType::kFloat32);
    args.bias = static_cast<float*>(bias.shaped({args.window.upsampling, args.outputs}).data);
  }
  args.workspace = call.workspace(DType::kFloat32);
  conv1d_weight_gradient(call.ready(), args);
}

// Operands and results: the arrays, all of one dtype. "swaps" has a flag for each.
void bind_move_taps(Call& call) {
  const bool to_taps_first = call.attribute<bool>("to_taps_first");
  std::vector<KernelMove> moves;
  std::optional<DType> dtype;
  for (const bool swaps : call.attribute<std::span<const int64_t>>("swaps")) {
    const Array from = call.operand("a kernel"), to = call.result("a moved kernel").of(from.dtype);
    dtype = from.of(dtype.value_or(from.dtype)).dtype;
    const Array &last = to_taps_first ? from : to, &first = to_taps_first ? to : from;
    const int64_t outer = last.shape.at(-3), inner = last.shape.at(-2), taps = last.shape.at(-1);
    require(last.size() < 1 << 30, "a kernel has ", last.size(), " elements");
    moves.push_back({last.shaped({outer, inner, taps}).data,
                     first.shaped({taps, swaps ? inner : outer, swaps ? outer : inner}).data, outer,
                     inner, taps, swaps});
  }
  require(dtype && (size_of(*dtype) == 2 || size_of(*dtype) == 4),
          "it moves arrays of 16 or 32 bits");
  move_taps(call.ready(), {moves, size_of(*dtype), to_taps_first});
}

const Target<bind_conv1d<false>> kConv1d("conv1d", 1);
const Target<bind_conv1d<true>> kSnakeConv1d("snake_conv1d", 1);
const Target<bind_anti_alias_conv1d> kAntiAliasConv1d("anti_alias_snake_conv1d", 1);
const Target<bind_residual_unit> kResidualUnit("residual_unit", 1);
const Target<bind_move_taps> kMoveTaps("move_taps", 1);
const Target<bind_weight_gradient> kWeightGradient("conv1d_weight_gradient", 1);

}  // namespace
}  // namespace jaxkern
