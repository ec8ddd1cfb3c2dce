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

// Which row of the state a row of the chunk has, and by how many steps its next window starts
// later. If that is none, the state must not be written.
struct Lease {
  int64_t row;
  int advance;
};

// What the clock says of a row, in this order.
enum Reading { kBeginReading, kEndReading, kOldestReading, kAdvanceReading, kRowReading };

struct Slot {
  int64_t rows;
  int64_t pool;     // the state's rows, if the clock gives each `Lease`. Otherwise 0.
  int kept, steps;  // of the window: those from the state, and those from the chunk
  int advance;      // of every row, or in a pool the most
  Matrix state;     // a row's kept steps, oldest first unless they are a ring
  Matrix clock;     // a row's readings

  JAXKERN_INLINE int window() const { return kept + steps; }
  JAXKERN_INLINE int read_clock(int64_t row, int index) const {
    return *clock.at<const int32_t>(row, 0, index);
  }
  JAXKERN_INLINE Bounds bounds(int64_t row) const {
    return {read_clock(row, kBeginReading), read_clock(row, kEndReading)};
  }
  JAXKERN_INLINE Lease lease(int64_t row) const {
    if (!pool) return {row, advance};
    const int index = read_clock(row, kRowReading), own = read_clock(row, kAdvanceReading);
    return 0 <= index && index < pool ? Lease{index, int(clamp(own, 0, advance))} : Lease{0, 0};
  }
};

// `clock` has the readings of all layers, [rows, count]. This one reads up to the `last` of its
// own.
inline Matrix take_readings(Call& call, const Array& clock, int64_t rows, Reading last) {
  const int64_t count = clock.shape.at(-1), first = call.attribute<int64_t>("reading");
  require(0 <= first && first < count - last, "reading is ", first);
  return {static_cast<int32_t*>(clock.of(DType::kInt32).shaped({rows, count}).data) + first, 0,
          count};
}

// Operands: the state of all layers, [rows, size], and their readings. If `is_pooled`, the state
// may have any rows. Result: the state, in place. A kept step has `width` elements.
inline Slot take_slot(Call& call, DType dtype, int64_t steps, int64_t width,
                      Reading last = kEndReading) {
  const Array state = call.operand("the state").of(dtype), clock = call.operand("the clock");
  const bool is_pooled = call.attribute<bool>("is_pooled", false);
  const int64_t held = state.shape.at(-2), size = state.shape.at(-1);
  const int64_t rows = is_pooled ? clock.shape.at(-2) : held;
  require(held > 0 || rows == 0, "the pool is empty");
  require(call.result("the new state").like(state.shaped({held, size})).data == state.data,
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
  return {rows,
          is_pooled ? held : 0,
          kept,
          int(steps),
          int(integer("advance", 1, steps)),
          {static_cast<char*>(state.data) + offset * size_of(dtype), width, size},
          take_readings(call, clock, rows, is_pooled ? kRowReading : last)};
}

}  // namespace jaxkern
