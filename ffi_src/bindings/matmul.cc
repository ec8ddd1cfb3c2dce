#ifdef JAXKERN_CUDA

#include "common/matmul.h"

#include "bindings/call.h"

namespace jaxkern {
namespace {

// `array` must be [batch, lines, columns], or have a batch of 1 if it may be `shared`.
Matrix to_matrix(const Array& array, int64_t batch, int64_t lines, int64_t columns, bool shared) {
  const int64_t entries = shared && array.shape.at(-3) == 1 ? 1 : batch;
  array.shaped({entries, lines, columns});
  return {array.data, columns, array.shape.stride(-3)};
}

// Operands: a, the weights, then the biases if `bias`. Results: y, then z if `save`.
// `gate` is "none", the "first" or "second" half of each of those three, or "separate" arrays.
template <void (*kLaunch)(Executor, const MatmulArgs&)>
void bind_matmul(Call& call) {
  const auto gate = call.attribute<std::string_view>("gate");
  const auto activation = call.attribute<std::string_view>("activation");
  const bool packed = gate == "first" || gate == "second";
  require(packed || gate == "none" || gate == "separate", "unknown gate '", gate, "'");

  const Array a = call.operand("a"), y = call.result("y");
  MatmulArgs args{};
  args.dtype = a.dtype;
  args.float_result = y.dtype == DType::kFloat32;
  args.a_transposed = call.attribute<bool>("a_transposed");
  args.b_transposed = call.attribute<bool>("b_transposed");
  args.batch = y.shape.at(-3), args.m = y.shape.at(-2), args.n = y.shape.at(-1);
  args.k = a.shape.at(args.a_transposed ? -2 : -1);
  args.gated = gate != "none";
  args.activation = activation == "none" ? Activation::kNone : parse_activation(activation);
  args.a = args.a_transposed ? to_matrix(a, args.batch, args.k, args.m, true)
                             : to_matrix(a, args.batch, args.m, args.k, true);
  args.y = to_matrix(args.float_result ? y : y.of(a.dtype), args.batch, args.m, args.n, false);

  // Takes the value's and the gate's [lines, n] matrices, or their transposes.
  const auto take_sides = [&](Matrix(&sides)[2], auto next, int64_t lines, bool transposed,
                              bool shared) {
    const int64_t columns = packed ? 2 * args.n : args.n;
    for (int side = 0; side < (gate == "separate" ? 2 : 1); ++side) {
      const Array array = next();
      sides[side] = transposed ? to_matrix(array, args.batch, columns, lines, shared)
                               : to_matrix(array, args.batch, lines, columns, shared);
      if (!packed) continue;
      sides[1] = sides[0];
      const int64_t half = args.n * (transposed ? lines : 1) * size_of(array.dtype);
      sides[gate == "second"].data = static_cast<char*>(array.data) + half;
    }
  };
  take_sides(
      args.b, [&] { return call.operand("b").of(a.dtype); }, args.k, args.b_transposed, true);
  if (const auto bias = call.attribute<std::string_view>("bias"); bias != "none") {
    args.float_bias = bias == "float32";
    const DType dtype = args.float_bias ? DType::kFloat32 : a.dtype;
    take_sides(args.bias, [&] { return call.operand("bias").of(dtype); }, 1, false, true);
  }
  if (call.attribute<bool>("save")) {
    take_sides(args.z, [&] { return call.result("z").of(y.dtype); }, args.m, false, false);
  }
  kLaunch(call.ready(), args);
}

const Target<bind_matmul<matmul>> kMatmul("matmul");
const Target<bind_matmul<matmul_shared>> kMatmulShared("matmul_shared");

}  // namespace
}  // namespace jaxkern

#endif
