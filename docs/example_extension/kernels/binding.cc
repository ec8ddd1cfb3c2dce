// Checks each call's buffers, and passes them to the platform's kernels.
#include "rms_norm.h"

using namespace jaxkern;

namespace {

void bind_forward(Call& call) {
  const Array x = call.operand("x"), weight = call.operand("weight").shaped({x.shape.at(-1)});
  const Array y = call.result("y").like(x);
  rms_norm::forward(call.ready(), {x, weight, call.attribute<float>("epsilon")}, y.data);
}

// It gets the arrays and then y's gradient, and gives the gradients that JAX asks for.
void bind_backward(Call& call) {
  const Array x = call.operand("x"), weight = call.operand("weight").shaped({x.shape.at(-1)});
  rms_norm::Gradients gradients{call.operand("y's gradient").like(x).data};
  if (call.is_live(0)) gradients.x = call.result("x's gradient").like(x).data;
  if (call.is_live(1)) gradients.weight = call.result("weight's gradient").like(weight).data;
  const rms_norm::Inputs inputs{x, weight, call.attribute<float>("epsilon")};
  const int64_t floats = inputs.rows() + inputs.chunks() * inputs.width();
  float* const scratch = call.workspace(DType::kFloat32).take<float>(floats);
  rms_norm::backward(call.ready(), inputs, gradients, scratch);
}

const Target<bind_forward> kForward("forward", 1);
const Target<bind_backward> kBackward("backward", 1);

}  // namespace
