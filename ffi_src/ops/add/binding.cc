#include "jaxkern/call.h"
#include "ops/add/add.h"

namespace jaxkern {
namespace {

void bind_add(Call& call) {
  const Array sum = call.result("the sum");
  const Array x = call.operand("x").of(sum.dtype).broadcasts_to(sum.shape);
  const Array y = call.operand("y").of(sum.dtype).broadcasts_to(sum.shape);
  ElementwiseArgs args{sum.dtype, {}, {x.data, y.data}, {sum.data}};
  for (int64_t axis = -1; axis >= -std::ssize(sum.shape); --axis) {
    ElementwiseArgs::Arrays::Offsets strides{x.shape.stride(axis), y.shape.stride(axis)};
    strides[ElementwiseArgs::kFirstOutput] = sum.shape.stride(axis);
    args.walk.add_axis(sum.shape.at(axis), strides);
  }
  add(call.ready(InPlace::kAllowed), args);
}

const Target<bind_add> kAdd("add", 1);

}  // namespace
}  // namespace jaxkern
