// The depthwise launchers, from their definitions. See tests/naive.py.
#include <vector>

#include "ops/conv/direct.h"
#include "ops/depthwise/plan.h"

namespace jaxkern {
namespace {

// One channel of one clip.
template <class T>
struct Strand {
  const DepthwiseArgs& args;
  int64_t entry, channel;

  T& at(const Matrix& array, int64_t step) const { return *array.at<T>(entry, step, channel); }
  float weight(int64_t stored) const { return float(*args.weights.at<T>(0, stored, channel)); }
  bool has_x(int64_t u) const { return !args.in.lengths || u < args.in.lengths[entry]; }

  float activated(int64_t u) const {
    const float x = float(at(args.x, u));
    if (!args.in.snake.alpha) return float(T(activate(args.in.activation, x).value));
    SnakeActivation<Pass::kForward, T, float> snake{args.in.snake.coefficients(channel)};
    return float(T(snake(x, 0)));
  }

  bool share_a_segment(int64_t t, int64_t u) const {
    if (!args.segment_ids) return true;
    const int32_t* const ids = args.segment_ids + entry * args.x_steps;
    return std::count(ids + std::min(t, u), ids + std::max(t, u) + 1, ids[t]) ==
           std::abs(t - u) + 1;
  }

  // Calls `f(stored tap, u)` for each step of x that step t of y is joined to.
  void for_each_link(int64_t t, auto f) const {
    for (int64_t tap = 0; tap < args.window.taps; ++tap) {
      const int64_t u = source_step(args, t, tap);
      if (u >= 0 && has_x(u) && share_a_segment(t, u)) f(args.window.stored(tap), u);
    }
  }

  float z(int64_t t) const {
    const Matrix& bias = args.out.bias[0];
    float sum = !bias.data            ? 0
                : args.out.float_bias ? *bias.at<float>(0, 0, channel)
                                      : float(*bias.at<T>(0, 0, channel));
    for_each_link(t, [&](int64_t k, int64_t u) { sum += weight(k) * activated(u); });
    return sum;
  }

  void forward() const {
    const Epilogue& out = args.out;
    for (int64_t t = 0; t < args.y_steps; ++t) {
      float y = activate(out.nonlinearity.activation, z(t)).value;
      for (int r = 0; r < out.residual_count; ++r) y += float(at(out.residuals[r], t));
      at(out.y, t) = T(t < out.length_of(entry) ? y * out.scale : 0);
    }
  }

  void backward(const Matrix& x_cotangent, std::vector<double>& sums) const {
    const int64_t taps = args.window.taps;
    std::vector<float> of_activated(args.x_steps);
    for (int64_t t = 0; t < args.out.length_of(entry); ++t) {
      const float slope = activate(args.out.nonlinearity.activation, z(t)).slope;
      const float g = args.out.scale * slope * float(at(args.out.y, t));
      sums[taps + kBiasRow] += g;
      for_each_link(t, [&](int64_t k, int64_t u) {
        sums[k] += g * activated(u), of_activated[u] += g * weight(k);
      });
    }
    for (int64_t u = 0; u < args.x_steps; ++u) {
      const float x = has_x(u) ? float(at(args.x, u)) : 0;
      float g = of_activated[u] * activate(args.in.activation, x).slope;
      if (args.in.snake.alpha) {
        SnakeActivation<Pass::kCotangent, T, float> snake{args.in.snake.coefficients(channel)};
        g = snake(x, g);
        sums[taps + kAlphaRow] += snake.sums.alpha, sums[taps + kBetaRow] += snake.sums.beta;
      }
      if (x_cotangent.data) at(x_cotangent, u) = T(g);
    }
  }
};

// Refuses a workspace that would be too small for a GPU's masks and one set of its sums.
void check_workspace(DepthwiseArgs args, int64_t sums) {
  if (args.segment_ids) args.workspace.take<uint64_t>(args.batch * args.x_steps);
  args.workspace.take<float>(sums);
}

// Refuses a layer whose tiles, if its clips were long, would not fit the smallest GPUs.
template <class Args>
void check_shared_memory(Args args, depthwise::Plan (&plan)(const Args&, int)) {
  args.batch = 1, args.x_steps = args.y_steps = 1 << 20;
  const int bytes = plan(args, /*multiprocessors=*/1).shared_bytes;
  require(bytes <= 99 << 10, "a tile takes ", bytes, " bytes");
}

}  // namespace

void depthwise_conv1d(Executor, const DepthwiseArgs& args) {
  if (args.inputs) check_shared_memory(args, depthwise::plan_forward);
  check_workspace(args, 0);
  dispatch_float(args.dtype, [&]<class T>() {
    for (int64_t entry = 0; entry < args.batch; ++entry) {
      for (int64_t c = 0; c < args.inputs; ++c) Strand<T>{args, entry, c}.forward();
    }
  });
}

void depthwise_conv1d_cotangent(Executor, const DepthwiseCotangentArgs& args) {
  const int64_t rows = args.window.taps + kRowsAfterTaps;
  if (args.inputs) check_shared_memory(args, depthwise::plan_backward);
  check_workspace(args, args.has_sums() * rows * args.inputs);
  dispatch_float(args.dtype, [&]<class T>() {
    for (int64_t c = 0; c < args.inputs; ++c) {
      std::vector<double> sums(rows);
      for (int64_t entry = 0; entry < args.batch; ++entry) {
        Strand<T>{args, entry, c}.backward(args.x_cotangent, sums);
      }
      for (int64_t row = 0; row < rows; ++row) args.store_sum<T>(row, c, sums[row]);
    }
  });
}

}  // namespace jaxkern
