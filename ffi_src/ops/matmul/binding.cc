#include "ops/matmul/matmul.h"

#include "jaxkern/call.h"
#include "ops/matmul/biased_activation.h"

namespace jaxkern {
namespace {

// `array` must be [batch, lines, columns], or have a batch of 1 if it may be `shared`.
Matrix to_matrix(const Array& array, int64_t batch, int64_t lines, int64_t columns, bool shared) {
  const int64_t entries = shared && array.shape.at(-3) == 1 ? 1 : batch;
  array.shaped({entries, lines, columns});
  return {array.data, columns, array.shape.stride(-3)};
}

// Where the gate's columns are: "none", the "first" or "second" half, or in "separate" arrays.
class Gate {
 public:
  explicit Gate(const Call& call) : where_(call.attribute<std::string_view>("gate")) {
    require(is_packed() || where_ == "none" || where_ == "separate", "unknown gate '", where_, "'");
  }

  bool exists() const { return where_ != "none"; }
  bool is_packed() const { return where_ == "first" || where_ == "second"; }
  int arrays() const { return where_ == "separate" ? 2 : 1; }
  int halves() const { return is_packed() ? 2 : 1; }

  // Sets the sides that array number `index` holds. A second half starts `half_bytes` in.
  void assign(Matrix (&sides)[2], int index, Matrix matrix, int64_t half_bytes) const {
    sides[index] = matrix;
    if (!is_packed()) return;
    sides[1] = matrix;
    sides[where_ == "second"].data = static_cast<char*>(matrix.data) + half_bytes;
  }

 private:
  std::string_view where_;
};

// Operands: a, the weights, the biases if `bias`, then the residual if `residual`.
// Results: y, z if `save`, then any workspace.
template <void (*kLaunch)(Executor, const MatmulArgs&)>
void bind_matmul(Call& call) {
  const Gate gate(call);
  const Array a = call.operand("a"), y = call.result("y");
  MatmulArgs args{};
  Epilogue& out = args.out;
  args.dtype = a.dtype;
  out.float_result = y.dtype == DType::kFloat32;
  args.highest_precision = call.attribute<bool>("highest_precision");
  args.a_transposed = call.attribute<bool>("a_transposed");
  args.b_transposed = call.attribute<bool>("b_transposed");
  out.batch = y.shape.at(-3), out.m = y.shape.at(-2), out.n = y.shape.at(-1);
  args.k = a.shape.at(args.a_transposed ? -2 : -1);
  out.nonlinearity = take_nonlinearity(call, gate.exists(), /*may_be_none=*/true);
  args.a = args.a_transposed ? to_matrix(a, out.batch, args.k, out.m, true)
                             : to_matrix(a, out.batch, out.m, args.k, true);
  out.y = to_matrix(out.float_result ? y : y.of(a.dtype), out.batch, out.m, out.n, false);

  // Takes the value's and the gate's [lines, n] matrices, or their transposes.
  const auto take_sides = [&](Matrix(&sides)[2], auto next, int64_t lines, bool transposed,
                              bool shared) {
    const int64_t columns = gate.halves() * out.n;
    for (int index = 0; index < gate.arrays(); ++index) {
      const Array array = next();
      gate.assign(sides, index,
                  transposed ? to_matrix(array, out.batch, columns, lines, shared)
                             : to_matrix(array, out.batch, lines, columns, shared),
                  out.n * (transposed ? lines : 1) * size_of(array.dtype));
    }
  };
  take_sides(
      args.b, [&] { return call.operand("b").of(a.dtype); }, args.k, args.b_transposed, true);
  require(!out.gated() || args.b[0].batch_stride == args.b[1].batch_stride,
          "the two weights differ in shape");
  if (const auto bias = call.attribute<std::string_view>("bias"); bias != "none") {
    out.float_bias = bias == "float32";
    const DType dtype = out.float_bias ? DType::kFloat32 : a.dtype;
    take_sides(out.bias, [&] { return call.operand("bias").of(dtype); }, 1, false, true);
  }
  if (call.attribute<bool>("residual", false)) {
    out.residual_count = 1;
    out.residuals[0] = to_matrix(call.operand("residual").like(y), out.batch, out.m, out.n, false);
  }
  if (call.attribute<bool>("save")) {
    take_sides(out.z, [&] { return call.result("z").of(y.dtype); }, out.m, false, false);
  }
  args.workspace = call.workspace(DType::kFloat32);
  kLaunch(call.ready(), args);
}

// Operands: each z, its bias, then y's cotangent. Results: their live cotangents, then partial
// sums. A bias has a size of 1 on the `row_axes` before the last. It is part of z already, so is
// not read.
void bind_biased_activation_cotangent(Call& call) {
  const Gate gate(call);
  const Array z = call.operand("z");
  const auto row_axes = call.attribute<int64_t>("row_axes");
  require(row_axes >= 0, "row_axes is ", row_axes);
  const int64_t columns = z.shape.at(-1);
  require(columns % gate.halves() == 0, "z has shape ", z.shape, ", which is odd on axis -1");
  BiasedActivationArgs args{};
  args.dtype = z.dtype;
  args.batch = z.along(-1 - row_axes).outer, args.m = 1, args.n = columns / gate.halves();
  args.nonlinearity = take_nonlinearity(call, gate.exists());
  Array bias{"", DType::kFloat32, z.shape, nullptr};
  for (int64_t axis = -2; axis >= -1 - row_axes; --axis) {
    args.m *= z.shape.at(axis), bias.shape = bias.shape.with(axis, 1);
  }

  const auto assign = [&](Matrix(&sides)[2], int index, const Array& array, int64_t rows) {
    gate.assign(sides, index, {array.data, columns, rows * columns}, args.n * size_of(array.dtype));
  };
  const int arrays = gate.arrays();
  for (int i = 0; i < arrays; ++i) assign(args.z, i, i ? call.operand("z").like(z) : z, args.m);
  for (int i = 0; i < arrays; ++i) call.operand("bias").like(bias);
  const Array g = call.operand("y's cotangent").of(z.dtype).shaped(z.shape.with(-1, args.n));
  args.y_cotangent = {g.data, args.n, args.m * args.n};
  for (int i = 0; i < arrays; ++i) {
    if (call.is_live(i)) assign(args.z_cotangent, i, call.result("z's cotangent").like(z), args.m);
  }
  for (int i = 0; i < arrays; ++i) {
    if (!call.is_live(arrays + i)) continue;
    assign(args.bias_cotangent, i, call.result("a bias's cotangent").like(bias), 1);
  }

  const Array sums = call.result("the partial sums").of(DType::kFloat32);
  const int64_t each = args.batch * args.nonlinearity.sides() * args.n;
  args.chunks = each ? sums.size() / each : 1;
  require(args.chunks > 0, "the partial sums need room for ", each, " elements");
  if (args.bias_cotangent[0].data || args.bias_cotangent[1].data) {
    args.partial_sums = static_cast<float*>(sums.data);
  }
  biased_activation_cotangent(call.ready(), args);
}

const Target<bind_matmul<matmul>> kMatmul("matmul", 1);
const Target<bind_matmul<matmul_shared>> kMatmulShared("matmul_shared", 1);
const Target<bind_biased_activation_cotangent> kBiasedActivation("biased_activation_cotangent", 1);

}  // namespace
}  // namespace jaxkern
