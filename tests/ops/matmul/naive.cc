// The products' launchers, as plainly as they can be written. See tests/naive.py.
#include <algorithm>

#include "common/biased_activation.h"
#include "common/matmul.h"

namespace jaxkern {

void matmul_shared(Executor, const MatmulArgs& args) {
  dispatch_float(args.dtype, [&]<class T>() {
    const auto read = [](const Matrix& m, bool transposed, int64_t entry, int64_t i, int64_t j) {
      return double(float(transposed ? *m.at<T>(entry, j, i) : *m.at<T>(entry, i, j)));
    };
    for (int64_t entry = 0; entry < args.batch; ++entry) {
      for (int64_t i = 0; i < args.m * args.n; ++i) {
        const int64_t row = i / args.n, column = i % args.n;
        const auto write = [&](const Matrix& m, float value) {
          if (args.float_result) *m.at<float>(entry, row, column) = value;
          if (!args.float_result) *m.at<T>(entry, row, column) = T(value);
        };
        float z[2] = {};
        for (int side = 0; side < args.sides(); ++side) {
          double sum = 0;
          for (int64_t k = 0; k < args.k; ++k) {
            sum += read(args.a, args.a_transposed, entry, row, k) *
                   read(args.b[side], args.b_transposed, entry, k, column);
          }
          z[side] = float(sum) + args.load_bias<T>(side, entry, column);
          if (args.z[side].data) write(args.z[side], z[side]);
        }
        float y = z[args.gated];
        dispatch_activation(args.activation, [&](auto f) { y = f(y).value; });
        write(args.y, args.gated ? z[0] * y : y);
      }
    }
  });
}

void matmul(Executor pool, const MatmulArgs& args) {
  std::ranges::fill(args.workspace, NAN);
  matmul_shared(pool, args);
}

void biased_activation_cotangent(Executor, const BiasedActivationArgs& args) {
  dispatch_float(args.dtype, [&]<class T>() {
    dispatch_activation(args.activation, [&](auto f) {
      for (int64_t i = 0; i < args.batch * args.n; ++i) {
        const int64_t entry = i / args.n, column = i % args.n;
        double sums[2] = {};
        for (int64_t row = 0; row < args.m; ++row) {
          const auto read = [&](const Matrix& m) { return float(*m.at<T>(entry, row, column)); };
          const float g = read(args.y_cotangent), value = read(args.z[0]);
          const Activated gate = f(read(args.z[args.gated]));
          const float cotangents[2] = {g * (args.gated ? gate.value : gate.slope),
                                       value * (g * gate.slope)};
          for (int side = 0; side < args.sides(); ++side) {
            sums[side] += cotangents[side];
            const Matrix& to = args.z_cotangent[side];
            if (to.data) *to.at<T>(entry, row, column) = T(cotangents[side]);
          }
        }
        for (int side = 0; side < args.sides(); ++side) {
          const Matrix& to = args.bias_cotangent[side];
          if (to.data) *to.at<float>(entry, 0, column) = sums[side];
        }
      }
    });
  });
}

}  // namespace jaxkern
