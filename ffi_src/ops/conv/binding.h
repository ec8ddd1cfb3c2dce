// The operands and attributes that every kind of convolution has.
#pragma once

#include <numeric>

#include "jaxkern/call.h"
#include "ops/conv/conv.h"

namespace jaxkern {

// An array of [entries, lines, columns], whose entries may lie further apart than they are long.
struct Clips : Array {
  int64_t stride;

  Clips(const Array& whole) : Array(whole), stride(whole.shape.stride(-3)) {}
};

// The attribute of that name, if there is one, picks a part of each entry of the buffer. It holds
// the elements before the part, then the part's lines and columns.
inline Clips take_part(const Call& call, std::string_view attribute, const Array& buffer) {
  Clips clips(buffer);
  const auto part = call.attribute<std::span<const int64_t>>(attribute, {});
  if (part.empty()) return clips;
  const int64_t room = buffer.shape.at(-2) * buffer.shape.at(-1);
  require(part.size() == 3 && part[0] >= 0 && part[1] > 0 && part[2] > 0 &&
              part[1] <= (room - part[0]) / part[2],
          attribute, " does not fit in ", buffer.shape);
  clips.shape = buffer.shape.with(-2, part[1]).with(-1, part[2]);
  clips.data = static_cast<char*>(buffer.data) + part[0] * size_of(buffer.dtype);
  return clips;
}

// An operand that may be a part of a buffer which has those of several layers.
inline Array take_vector(Call& call, std::string_view name, std::string_view part, int64_t size) {
  const Array buffer = call.operand(name);
  return buffer.shape.size() == 1 ? buffer.shaped({size})
                                  : take_part(call, part, buffer).shaped({1, 1, size});
}

inline Clips take_y(Call& call) { return take_part(call, "y_part", call.result("y")); }

inline Matrix to_matrix(const Clips& clips, int64_t entries, int64_t lines, int64_t columns) {
  return {clips.shaped({entries, lines, columns}).data, columns, clips.stride};
}

inline Window take_window(const Call& call, int64_t taps) {
  const auto integer = [&](std::string_view name, int64_t least) {
    const auto value = call.attribute<int64_t>(name);
    require(least <= value && value <= INT32_MAX, name, " is ", value);
    return value;
  };
  const Window window{taps,
                      integer("stride", 1),
                      integer("upsampling", 1),
                      integer("dilation", 1),
                      integer("before", INT32_MIN),
                      call.attribute<bool>("flipped")};
  require(window.stride == 1 || window.upsampling == 1, "stride or upsampling must be 1");
  require(std::gcd(window.upsampling, window.dilation) == 1,
          "upsampling and dilation must share no factor");
  return window;
}

inline Convolution take_convolution(const Call& call, const Array& x, int64_t taps,
                                    const Array& y) {
  Convolution c{x.dtype,        take_window(call, taps), x.shape.at(-3), x.shape.at(-2),
                y.shape.at(-2), x.shape.at(-1),          y.shape.at(-1), {}};
  c.x = to_matrix(x, c.batch, c.x_steps, c.inputs);
  c.groups = call.attribute<int64_t>("groups", 1);
  require(c.groups > 0 && c.inputs % c.groups == 0 && c.outputs % c.groups == 0, "groups is ",
          c.groups);
  return c;
}

// A flat array that has no channels. With "has_channel_shards" it comes once for each of those.
inline const int32_t* take_integers(Call& call, std::string_view name, int64_t count) {
  const Array array = call.operand(name).of(DType::kInt32);
  const bool repeats = call.attribute<bool>("has_channel_shards", false) && array.size() > count;
  return static_cast<const int32_t*>((repeats ? array : array.shaped({count})).data);
}

inline const int32_t* take_lengths(Call& call, const Convolution& c) {
  return take_integers(call, "lengths", c.batch);
}

// Operands: the bias if `bias`, the residual if `residual`, `addends` more of those, then the
// lengths if `has_lengths`. Results after y: z if `save`.
inline Epilogue take_epilogue(Call& call, const Convolution& c, const Clips& y,
                              int64_t bias_period = 0) {
  require(0 <= bias_period && bias_period <= c.outputs && bias_period % 4 == 0, "bias_period is ",
          bias_period);
  Epilogue out{};
  out.bias_period = bias_period;
  out.batch = c.batch, out.m = c.y_steps, out.n = c.outputs;
  out.nonlinearity = take_nonlinearity(call, /*gated=*/false, /*may_be_none=*/true);
  out.float_result = c.dtype == DType::kFloat32;
  out.scale = call.attribute<float>("scale", 1);
  const auto like_y = [&](const Clips& clips) {
    clips.of(c.dtype);
    return to_matrix(clips, out.batch, out.m, out.n);
  };
  out.y = like_y(y);
  if (call.attribute<bool>("bias")) {
    const Array bias = take_vector(call, "bias", "bias_part", bias_period ? bias_period : out.n);
    out.float_bias = bias.dtype == DType::kFloat32;
    out.bias[0] = {(out.float_bias ? bias : bias.of(c.dtype)).data, out.n, 0};
  }
  const auto addends = call.attribute<int64_t>("addends", 0);
  require(0 <= addends && addends < Epilogue::kMostResiduals, "addends is ", addends);
  out.residual_count = call.attribute<bool>("residual") + addends;
  for (int r = 0; r < out.residual_count; ++r) {
    const std::string part = "residual_part_" + std::to_string(r);
    out.residuals[r] = like_y(take_part(call, part, call.operand("residual")));
  }
  if (call.attribute<bool>("has_lengths", false)) out.lengths = take_lengths(call, c);
  if (call.attribute<bool>("save")) out.z[0] = like_y(call.result("z"));
  return out;
}

inline InputSnake take_snake(Call& call, int64_t channels) {
  const auto parameter = [&](std::string_view name, std::string_view part) {
    return static_cast<float*>(take_vector(call, name, part, channels).of(DType::kFloat32).data);
  };
  return {parameter("alpha", "alpha_part"), parameter("beta", "beta_part"),
          call.attribute<bool>("log_scale")};
}

// Operands: any Snake's alpha and beta, then x's lengths if `has_input_lengths`. Without those, a
// Snake ends at y's.
inline Prologue take_prologue(Call& call, const Convolution& c, const Epilogue& out,
                              bool has_snake) {
  Prologue in{take_activation(call, "input_"), {}, nullptr};
  require(!(has_snake && in.activation), "x can have only one activation");
  if (has_snake) in.snake = take_snake(call, c.inputs), in.lengths = out.lengths;
  if (call.attribute<bool>("has_input_lengths", false)) in.lengths = take_lengths(call, c);
  return in;
}

}  // namespace jaxkern
