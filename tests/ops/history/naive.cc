// The launchers of a stream's history, from their definitions. See tests/naive.py.
#include <vector>

#include "ops/history/history.h"

namespace jaxkern {
namespace {

// One element of each step of a row's window. It updates the state too.
template <class T, class F>
std::vector<T> join(const Slot& slot, const Matrix& chunk, int64_t row, int64_t column,
                    F activate) {
  std::vector<T> window(slot.window(), T{});
  for (int step = 0; step < slot.window(); ++step) {
    if (!slot.bounds(row).has(step)) continue;
    window[step] = step < slot.kept ? *slot.state.at<T>(row, step, column)
                                    : activate(*chunk.at<T>(row, step - slot.kept, column));
  }
  for (int step = 0; step < slot.kept; ++step) {
    *slot.state.at<T>(row, step, column) = window[slot.advance + step];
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
