#include "jaxkern/call.h"
#include "ops/glu/glu.h"

namespace jaxkern {
namespace {

// A value and a gate, or their derivatives: the halves of one array, or two arrays.
struct Halves {
  void *value = nullptr, *gate = nullptr;
};

// Operands: x, or the value and the gate; then their live tangents, or the result's cotangent.
template <Pass kPass>
void bind_glu(Call& call) {
  const bool packed = call.attribute<bool>("packed");
  const Array x = call.operand("x");
  Shape shape = x.shape;
  int64_t lines = 1, width = x.size();
  if (packed) {
    const auto axis = call.attribute<int64_t>("axis");
    const Rows rows = x.along(axis);
    require(rows.length % 2 == 0, "x has shape ", x.shape, ", which is odd on axis ", axis);
    shape = x.shape.with(axis, rows.length / 2);
    lines = rows.outer, width = rows.length / 2 * rows.inner;
  }
  const auto split = [&](const Array& array) {
    void* const second = static_cast<char*>(array.like(x).data) + width * size_of(x.dtype);
    return call.attribute<bool>("gate_first") ? Halves{second, array.data}
                                              : Halves{array.data, second};
  };
  const auto take_live = [&](Array (Call::*next)(std::string_view), std::string_view name) {
    if (packed) return split((call.*next)(name));
    const auto one = [&](int i) {
      return call.is_live(i) ? (call.*next)(name).like(x).data : nullptr;
    };
    return Halves{one(0), one(1)};
  };

  const auto [value, gate] = packed ? split(x) : Halves{x.data, call.operand("gate").like(x).data};
  ElementwiseArgs args{x.dtype, {}, {value, gate}, {}};
  ElementwiseArgs::Arrays::Offsets pitches;
  pitches.fill(2 * width);
  if (kPass == Pass::kTangent) {
    const Halves tangents = take_live(&Call::operand, "a tangent");
    args.in[2] = tangents.value, args.in[3] = tangents.gate;
  }
  if (kPass == Pass::kCotangent) {
    args.in[2] = call.operand("y's cotangent").of(x.dtype).shaped(shape).data;
    pitches[2] = width;
    const Halves cotangents = take_live(&Call::result, "a cotangent");
    args.out[0] = cotangents.value, args.out[1] = cotangents.gate;
  } else {
    args.out[0] = call.result("y").of(x.dtype).shaped(shape).data;
    pitches[ElementwiseArgs::kFirstOutput] = width;
  }
  args.walk.add_axis(width, {1, 1, 1, 1, 1, 1});
  args.walk.add_axis(lines, pitches);
  const Nonlinearity nonlinearity = take_nonlinearity(call, true);
  gated_unit(call.ready(InPlace::kAllowed), args, kPass, nonlinearity);
}

const Target<bind_glu<Pass::kForward>> kForward("glu", 1);
const Target<bind_glu<Pass::kTangent>> kTangent("glu_tangent", 1);
const Target<bind_glu<Pass::kCotangent>> kCotangent("glu_cotangent", 1);

}  // namespace
}  // namespace jaxkern
