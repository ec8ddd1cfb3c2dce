// What a streamed layer keeps between chunks: its slot in the stream's state.
#pragma once

#include "jaxkern/call.h"
#include "jaxkern/matrix.h"

namespace jaxkern {

// A layer works on a window, which is the steps that it has kept followed by the chunk's. These are
// the steps of that window which lie within the row's clip. Either may be outside the window.
struct Bounds {
  int begin, end;

  JAXKERN_INLINE bool has(int step) const { return begin <= step && step < end; }
};

struct Slot {
  int64_t rows;
  int kept, steps;  // of the window: those from the state, and those from the chunk
  int advance;      // by how many steps the next chunk's window starts later
  Matrix state;     // a row's kept steps, oldest first unless they are a ring
  Matrix clock;     // a row's `Bounds`, then whatever else the layer has asked for

  JAXKERN_INLINE int window() const { return kept + steps; }
  JAXKERN_INLINE int read_clock(int64_t row, int index) const {
    return *clock.at<const int32_t>(row, 0, index);
  }
  JAXKERN_INLINE Bounds bounds(int64_t row) const {
    return {read_clock(row, 0), read_clock(row, 1)};
  }
};

// Operands: the state of all layers, [rows, size], and all their clock readings, [rows, count].
// Result: the state, in place. A kept step has `width` elements, and the layer reads `readings`.
inline Slot take_slot(Call& call, DType dtype, int64_t steps, int64_t width, int readings = 2) {
  const Array state = call.operand("the state").of(dtype);
  const int64_t rows = state.shape.at(-2), size = state.shape.at(-1);
  const Array clock = call.operand("the clock").of(DType::kInt32);
  const int64_t count = clock.shape.at(-1);
  require(call.result("the new state").like(state.shaped({rows, size})).data == state.data,
          "the state must be updated in place");

  const auto integer = [&](std::string_view name, int64_t least, int64_t most) {
    const auto value = call.attribute<int64_t>(name);
    require(least <= value && value <= most, name, " is ", value);
    return value;
  };
  constexpr int64_t kMostSteps = 1 << 29;
  require(0 < steps && steps <= kMostSteps && width > 0, "a chunk has ", steps, " steps of ",
          width);
  const int64_t offset = integer("offset", 0, size);
  const int kept = integer("kept", 0, std::min((size - offset) / width, kMostSteps));
  auto* const times = static_cast<int32_t*>(clock.shaped({rows, count}).data);
  return {rows,
          kept,
          int(steps),
          int(integer("advance", 1, steps)),
          {static_cast<char*>(state.data) + offset * size_of(dtype), width, size},
          {times + integer("reading", 0, count - readings), 0, count}};
}

}  // namespace jaxkern
