#include "common/snake.h"

#include <algorithm>

#include "bindings/call.h"

namespace jaxkern {
namespace {

// Operands: x, alpha and beta, then the live tangents or the cotangent of y.
// Results: y or its tangent, or else the live cotangents and, for the parameters, a workspace.
SnakeArgs take_arguments(Call& call, Pass pass) {
  const Array x = call.operand("x");
  const auto axis = call.attribute<int64_t>("axis");
  const auto per_row = [&](const Array& array) {
    return static_cast<float*>(array.of(DType::kFloat32).shaped(x.shape.with(axis, 1)).data);
  };

  SnakeArgs args{};
  args.pass = pass;
  args.dtype = x.dtype;
  args.rows = x.along(axis);
  args.log_scale = call.attribute<bool>("log_scale");
  args.x = x.data;
  args.alpha = per_row(call.operand("alpha"));
  args.beta = per_row(call.operand("beta"));
  if (pass == Pass::kTangent) {
    if (call.is_live(0)) args.seed = call.operand("x's tangent").like(x).data;
    if (call.is_live(1)) args.alpha_tangent = per_row(call.operand("alpha's tangent"));
    if (call.is_live(2)) args.beta_tangent = per_row(call.operand("beta's tangent"));
  }
  if (pass != Pass::kCotangent) {
    args.out = call.result("y").like(x).data;
    return args;
  }

  args.seed = call.operand("y's cotangent").like(x).data;
  if (call.is_live(0)) args.out = call.result("x's cotangent").like(x).data;
  if (call.is_live(1)) args.alpha_cotangent = per_row(call.result("alpha's cotangent"));
  if (call.is_live(2)) args.beta_cotangent = per_row(call.result("beta's cotangent"));
  if (call.is_live(1) || call.is_live(2)) {
    args.slots = args.rows.length * size_of(x.dtype) / SnakeArgs::kBytesPerSlot + 1;
    args.partial_sums =
        static_cast<ParameterSums<float>*>(call.result("workspace")
                                               .of(DType::kFloat32)
                                               .shaped(x.shape.with(axis, 2 * args.slots))
                                               .data);
  }
  return args;
}

void take_filter(const Call& call, std::string_view name, float gain, float (&filter)[kTaps]) {
  const auto taps = call.attribute<std::span<const float>>(name);
  require(taps.size() == kTaps, name, " has ", taps.size(), " taps, expected ", kTaps);
  std::ranges::transform(taps, filter, [&](float tap) { return gain * tap; });
}

template <Pass kPass>
void bind_anti_alias_snake(Call& call) {
  const SnakeArgs args = take_arguments(call, kPass);
  SnakeFilters filters;
  take_filter(call, "up_filter", 2, filters.up);
  take_filter(call, "down_filter", 1, filters.down);
  anti_alias_snake(call.ready(), args, filters);
}

const Target<bind_anti_alias_snake<Pass::kForward>> kForward("anti_alias_snake");
const Target<bind_anti_alias_snake<Pass::kTangent>> kTangent("anti_alias_snake_tangent");
const Target<bind_anti_alias_snake<Pass::kCotangent>> kCotangent("anti_alias_snake_cotangent");

}  // namespace
}  // namespace jaxkern
