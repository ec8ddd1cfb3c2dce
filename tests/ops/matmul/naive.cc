// The products' launchers, as plainly as they can be written. See tests/naive.py.
#include "ops/matmul/biased_activation.h"
#include "ops/matmul/sm90/kernel.h"

namespace jaxkern {

void matmul_shared(Executor, const MatmulArgs& args) {
  const Epilogue& out = args.out;
  dispatch_float(args.dtype, [&]<class T>() {
    const auto read = [](const Matrix& m, bool transposed, int64_t entry, int64_t i, int64_t j) {
      return double(float(transposed ? *m.at<T>(entry, j, i) : *m.at<T>(entry, i, j)));
    };
    const auto sums = [&](int side, int64_t entry, int64_t row, int64_t first) {
      Vector<float, 4> four{};
      for (int64_t column = first; column < std::min(first + 4, out.n); ++column) {
        double sum = 0;
        for (int64_t k = 0; k < args.k; ++k) {
          sum += read(args.a, args.a_transposed, entry, row, k) *
                 read(args.b[side], args.b_transposed, entry, k, column);
        }
        four[column - first] = sum;
      }
      return four;
    };
    for (int64_t line = 0; line < out.batch * out.m; ++line) {
      const int64_t entry = line / out.m, row = line % out.m;
      for (int64_t column = 0; column < out.n; column += 4) {
        const auto first = sums(0, entry, row, column);
        FourColumns<T>::finish(out, entry, row, column, first,
                               out.gated() ? sums(1, entry, row, column) : first);
      }
    }
  });
}

// A GPU would give the right result for such a call too, but many times more slowly.
void matmul(Executor pool, const MatmulArgs& args) {
  const bool is_empty = args.out.batch * args.out.m * args.out.n * args.k == 0;
  require(is_empty || sm90::supports(args), "tensor cores cannot take this call");
  Workspace workspace = args.workspace;
  const int64_t floats = workspace.room<float>();
  std::fill_n(workspace.take<float>(floats), floats, NAN);
  matmul_shared(pool, args);
}

void biased_activation_cotangent(Executor, const BiasedActivationArgs& args) {
  const Nonlinearity& unit = args.nonlinearity;
  dispatch_float(args.dtype, [&]<class T>() {
    dispatch_activation(unit.activation, [&](auto f) {
      for (int64_t i = 0; i < args.batch * args.n; ++i) {
        const int64_t entry = i / args.n, column = i % args.n;
        double sums[2] = {};
        for (int64_t row = 0; row < args.m; ++row) {
          const auto read = [&](const Matrix& m) { return float(*m.at<T>(entry, row, column)); };
          const float g = read(args.y_cotangent), z = read(args.z[0]);
          const std::array<float, 2> cotangents = unit.gated
                                                      ? unit.at(f, z, read(args.z[1])).cotangents(g)
                                                      : std::array<float, 2>{g * f(z).slope};
          for (int side = 0; side < unit.sides(); ++side) {
            sums[side] += cotangents[side];
            const Matrix& to = args.z_cotangent[side];
            if (to.data) *to.at<T>(entry, row, column) = T(cotangents[side]);
          }
        }
        for (int side = 0; side < unit.sides(); ++side) {
          const Matrix& to = args.bias_cotangent[side];
          if (to.data) *to.at<float>(entry, 0, column) = sums[side];
        }
      }
    });
  });
}

}  // namespace jaxkern
