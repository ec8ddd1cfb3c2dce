// The launchers of a stream's history, from their definitions. See tests/naive.py.
#include <vector>

#include "ops/history/history.h"

namespace jaxkern {
namespace {

// One element of each step of a row's window. It updates the state too.
template <class T, class F>
std::vector<T> join(const Slot& slot, const Matrix& chunk, int64_t row, int64_t column,
                    F activate) {
  const Lease lease = slot.lease(row);
  std::vector<T> window(slot.window(), T{});
  for (int step = 0; step < slot.window(); ++step) {
    if (!slot.bounds(row).has(step)) continue;
    window[step] = step < slot.kept ? *slot.state.at<T>(lease.row, step, column)
                                    : activate(*chunk.at<T>(row, step - slot.kept, column));
  }
  for (int step = 0; step < slot.kept && lease.advance; ++step) {
    *slot.state.at<T>(lease.row, step, column) = window[lease.advance + step];
  }
  return window;
}

template <class T, class F>
void join_all(const JoinArgs& args, F activate) {
  for (int64_t row = 0; row < args.slot.rows; ++row) {
    for (int64_t column = 0; column < args.width; ++column) {
      const auto window =
          join<T>(args.slot, args.chunk, row, column, [&](T x) { return activate(x, column); });
      for (size_t step = 0; step < window.size(); ++step) {
        *args.window.at<T>(row, step, column) = window[step];
      }
    }
  }
}

}  // namespace

void join_history(Executor, const JoinArgs& args) {
  if (!args.snake.alpha) {
    return dispatch_bits(size_of(args.dtype),
                         [&]<class T>() { join_all<T>(args, [](T x, int64_t) { return x; }); });
  }
  dispatch_float(args.dtype, [&]<class T>() {
    join_all<T>(args, [&](T x, int64_t column) {
      const auto k = args.snake.coefficients(column);
      return T(k.value(float(x), std::sin(k.alpha * float(x))));
    });
  });
}

void window_snake(Executor, const WindowSnakeArgs& args) {
  dispatch_float(args.dtype, [&]<class T>() {
    for (int64_t row = 0; row < args.rows; ++row) {
      const auto [begin, end] = args.bounds(row);
      for (int64_t c = 0; c < args.width; ++c) {
        const auto k = args.snake.coefficients(c);
        const auto activated = [&](int step) {  // at twice the rate
          step = clamp(step, 2 * begin, 2 * end - 1);
          float u = 0;
          for (int tap = (step + 1) % 2; tap < args.kTaps; tap += 2) {
            const int source = clamp((step + 5 - tap) / 2, begin, end - 1);
            u += args.up[tap] * float(*args.window.at<T>(row, source, c));
          }
          return k.value(u, std::sin(k.alpha * u));
        };
        for (int t = args.first; t < args.first + args.steps; ++t) {
          float sum = 0;
          for (int tap = 0; tap < args.kTaps && begin <= t && t < end; ++tap) {
            sum += args.down[tap] * activated(2 * t + tap - 5);
          }
          *args.y.at<T>(row, t - args.first, c) = T(sum);
        }
      }
    }
  });
}

void filter_history(Executor, const FilterArgs& args) {
  dispatch_float(args.dtype, [&]<class T>() {
    for (int64_t row = 0; row < args.slot.rows; ++row) {
      for (int64_t c = 0; c < args.width; ++c) {
        const auto window = join<T>(args.slot, args.chunk, row, c, [](T x) { return x; });
        for (int step = 0; step < args.slot.steps; ++step) {
          float sum = !args.bias        ? 0
                      : args.float_bias ? static_cast<const float*>(args.bias)[c]
                                        : float(static_cast<const T*>(args.bias)[c]);
          for (int tap = 0; tap <= args.slot.kept; ++tap) {
            const T weight = static_cast<const T*>(args.weights)[tap * args.width + c];
            sum += float(window[step + tap]) * float(weight);
          }
          *args.y.at<T>(row, step, c) = T(activate(args.activation, sum).value);
        }
      }
    }
  });
}

}  // namespace jaxkern
