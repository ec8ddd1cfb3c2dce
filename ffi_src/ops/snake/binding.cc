#include "ops/snake/binding.h"

#include "ops/members.h"
#include "ops/snake/addend.h"

namespace jaxkern {
namespace {

// Operands: x, alpha, beta and, if `has_lengths`, those; then the live tangents or the cotangent of
// y, and an addend if `has_addend`. Results: y or its tangent, or else the live cotangents and, for
// the parameters, a workspace.
SnakeArgs take_arguments(Call& call, Pass pass, const SnakeFilters* filters) {
  const Array x = call.operand("x");
  const auto axis = call.attribute<int64_t>("axis");
  const auto per_row = [&](const Array& array) {
    return static_cast<float*>(array.of(DType::kFloat32).shaped(x.shape.with(axis, 1)).data);
  };

  const int64_t length = x.shape.at(axis);
  const Shape y_shape = x.shape.with(axis, filters ? filters->output_length(length) : length);

  SnakeArgs args{};
  args.pass = pass;
  args.dtype = x.dtype;
  args.rows = x.along(axis);
  args.log_scale = call.attribute<bool>("log_scale");
  args.may_use_tf32 = call.attribute<bool>("may_use_tf32", false);
  args.x = x.data;

  // The parameters and their tangents may all leave out the same leading axes, as a size of 1.
  const Array alpha = call.operand("alpha").of(DType::kFloat32);
  Shape rows = x.shape.with(axis, 1);
  for (size_t a = 0; a < std::min(rows.size(), alpha.shape.size()) && alpha.shape[a] == 1; ++a)
    rows[a] = 1;
  const auto parameter = [&](const Array& array) {
    return static_cast<float*>(array.of(alpha.dtype).shaped(rows).data);
  };
  args.alpha = parameter(alpha);
  args.beta = parameter(call.operand("beta"));
  args.repeats = alpha.size() < args.rows.outer * args.rows.inner;
  if (args.repeats) {
    require(args.rows.outer * args.rows.inner <= INT32_MAX, "so many rows need a parameter each");
    args.period = Divisor<uint32_t>(alpha.size());
  }
  if (filters && call.attribute<bool>("has_lengths")) {
    args.lengths = static_cast<int32_t*>(
        call.operand("lengths").of(DType::kInt32).shaped(x.shape.with(axis, 1)).data);
  }
  if (pass == Pass::kTangent) {
    if (call.is_live(0)) args.derivative = call.operand("x's tangent").like(x).data;
    if (call.is_live(1)) args.alpha_tangent = parameter(call.operand("alpha's tangent"));
    if (call.is_live(2)) args.beta_tangent = parameter(call.operand("beta's tangent"));
  }
  if (pass != Pass::kCotangent) {
    args.out = call.result("y").of(x.dtype).shaped(y_shape).data;
    return args;
  }

  args.derivative = call.operand("y's cotangent").of(x.dtype).shaped(y_shape).data;
  if (call.is_live(0)) args.out = call.result("x's cotangent").like(x).data;
  if (call.attribute<bool>("has_addend", false)) {
    require(call.is_live(0), "an addend needs x's cotangent");
    args.addend = call.operand("the addend").like(x).data;
  }
  if (call.is_live(1)) args.alpha_cotangent = per_row(call.result("alpha's cotangent"));
  if (call.is_live(2)) args.beta_cotangent = per_row(call.result("beta's cotangent"));
  if (call.is_live(1) || call.is_live(2)) {
    const Array sums = call.result("the workspace").of(DType::kFloat32);
    args.slots = sums.shape.at(axis) / 2;
    require(args.slots > 0, "the workspace has no slots");
    sums.shaped(x.shape.with(axis, 2 * args.slots));
    args.partial_sums = static_cast<ParameterSums<float>*>(sums.data);
  }
  return args;
}

// All the members have the first one's filters.
template <Pass kPass>
void bind_anti_alias_snake(Call& call) {
  const SnakeFilters filters = take_filters(call);
  const auto members = take_members(call, [&] { return take_arguments(call, kPass, &filters); });
  if (filters.can_stream()) return anti_alias_snakes(call.ready(), members, filters);
  for (const SnakeArgs& args : members) {
    general_anti_alias_snake(call.ready(), args, filters);
    add_addend(call.ready(), args);
  }
}

template <Pass kPass>
void bind_snake(Call& call) {
  const SnakeArgs args = take_arguments(call, kPass, nullptr);
  snake(call.ready(args.addend ? InPlace::kRefused : InPlace::kAllowed), args);
}

const Target<bind_snake<Pass::kForward>> kPlainForward("snake", 1);
const Target<bind_snake<Pass::kTangent>> kPlainTangent("snake_tangent", 1);
const Target<bind_snake<Pass::kCotangent>> kPlainCotangent("snake_cotangent", 1);
const Target<bind_anti_alias_snake<Pass::kForward>> kForward("anti_alias_snake", 1);
const Target<bind_anti_alias_snake<Pass::kTangent>> kTangent("anti_alias_snake_tangent", 1);
const Target<bind_anti_alias_snake<Pass::kCotangent>> kCotangent("anti_alias_snake_cotangent", 1);

}  // namespace
}  // namespace jaxkern
