#include "ops/conv/binding.h"

#include "ops/history/history.h"
#include "ops/snake/binding.h"

namespace jaxkern {
namespace {

// Operands: the chunk, the slot's, then alpha and beta if `has_snake`. Results: the window, then
// the slot's. With `in_place`, the first operand is the window too, with the chunk at its end.
void bind_join_history(Call& call) {
  const Array x = call.operand("the chunk"), window = call.result("the window").of(x.dtype);
  const bool is_in_place = call.attribute<bool>("in_place");
  const int64_t width = x.shape.at(-1), skipped = is_in_place ? call.attribute<int64_t>("kept") : 0;
  require(skipped >= 0, "kept is ", skipped);
  const Slot slot = take_slot(call, x.dtype, x.shape.at(-2) - skipped, width);
  JoinArgs args{x.dtype,
                width,
                slot,
                to_matrix(x, slot.rows, skipped + slot.steps, width),
                to_matrix(window, slot.rows, slot.window(), width),
                is_in_place,
                {}};
  args.chunk.data = args.chunk.at<char>(0, skipped * size_of(x.dtype), 0);
  if (call.attribute<bool>("has_snake")) args.snake = take_snake(call, width);
  require(!is_in_place || (window.data == x.data && !args.snake.alpha),
          "in place, the window must be the first operand, with no Snake");
  join_history(call.ready(InPlace::kAllowed), args);
}

// Operands: the chunk, the slot's, the weights, then the bias if `bias`. Results: y, then the
// slot's.
void bind_filter_history(Call& call) {
  const Array x = call.operand("the chunk"), y = call.result("y").like(x);
  const int64_t width = x.shape.at(-1);
  const Slot slot = take_slot(call, x.dtype, x.shape.at(-2), width);
  FilterArgs args{x.dtype,
                  width,
                  slot,
                  to_matrix(x, slot.rows, slot.steps, width),
                  to_matrix(y, slot.rows, slot.steps, width),
                  call.operand("the weights").of(x.dtype).shaped({slot.kept + 1, 1, width}).data,
                  nullptr,
                  false,
                  take_activation(call)};
  if (call.attribute<bool>("bias")) {
    const Array bias = call.operand("bias").shaped({width});
    args.float_bias = bias.dtype == DType::kFloat32;
    args.bias = (args.float_bias ? bias : bias.of(x.dtype)).data;
  }
  require(0 < slot.kept && slot.kept < args.kMostTaps && slot.advance == slot.steps,
          "it cannot filter ", slot.steps, " steps with ", slot.kept + 1, " taps, and advance by ",
          slot.advance);
  const int bytes = size_of(x.dtype);
  require(widest_unit(width * bytes, slot.state.data, slot.state.batch_stride * bytes) == 16,
          "steps must start on multiples of 16 bytes");
  filter_history(call.ready(InPlace::kAllowed), args);
}

// Operands: the window, the readings, alpha and beta. Result: y.
void bind_window_snake(Call& call) {
  using Args = WindowSnakeArgs;
  const Array x = call.operand("the window"), clock = call.operand("the clock");
  const Array y = call.result("y").of(x.dtype);
  const int64_t rows = x.shape.at(-3), total = x.shape.at(-2), width = x.shape.at(-1);
  const int64_t first = call.attribute<int64_t>("first"), steps = y.shape.at(-2);
  require(width < 1 << 26, "a step has ", width, " channels");
  require(total <= 1 << 29 && Args::kReach <= first && first <= total - steps - Args::kReach,
          "a window of ", total, " steps cannot give ", steps, " from step ", first);
  Args args{x.dtype,
            rows,
            width,
            int(total),
            int(first),
            int(steps),
            to_matrix(x, rows, total, width),
            to_matrix(y, rows, steps, width),
            take_readings(call, clock, rows, kEndReading),
            take_snake(call, width),
            {},
            {}};
  const auto take_taps = [&](const std::string& name, float* taps) {
    const Resampler filter = take_resampler(call, name);
    require(filter.ratio == 2 && filter.taps == Args::kTaps, name,
            " must have a ratio of 2, and 12 taps");
    std::copy_n(filter.tap, Args::kTaps, taps);
  };
  take_taps("up", args.up), take_taps("down", args.down);
  window_snake(call.ready(), args);
}

const Target<bind_window_snake> kWindowSnake("window_snake", 1);
const Target<bind_join_history> kJoinHistory("join_history", 1);
const Target<bind_filter_history> kFilterHistory("filter_history", 1);

}  // namespace
}  // namespace jaxkern
