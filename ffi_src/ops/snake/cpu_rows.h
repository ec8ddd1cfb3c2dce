// How the CPU's Snake kernels divide their work. A task takes up to kLanes rows of one length over
// a chunk of time, and works on them as float vectors with a row in each lane. In either layout,
// the copies to and from those cost about half as much as the arithmetic.
#pragma once

#include <algorithm>

#include "ops/snake/activation.h"

namespace jaxkern {

inline constexpr int kLanes = 8;
// One time step of a task's rows, as the copies see it and as the arithmetic does.
struct alignas(kLanes * sizeof(float)) LaneBuffer {
  float lane[kLanes];
};
using Lanes [[gnu::vector_size(sizeof(LaneBuffer))]] = float;

class RowTask {
 public:
  RowTask(const SnakeArgs& args, int64_t first_row, int size, int64_t chunk);

  int64_t chunk;
  int64_t length;  // of these rows, which may end before the signal does

  SnakeCoefficients<Lanes> coefficients() const;

  // Copies `steps` steps from `time` on, of a signal of `signal_length`. A null one reads as zeros.
  void load(LaneBuffer* to, const void* signal, int64_t signal_length, int64_t time,
            int steps) const;
  // The other way, to the call's result.
  void store(const LaneBuffer* from, int64_t signal_length, int64_t time, int steps) const;
  void store_sums(const ParameterSums<Lanes>& sums) const;

 private:
  // Calls `f(an element for the buffer, its offset in the signal)`. A const buffer is being stored.
  template <class Buffer, class F>
  void for_each(Buffer* buffer, int64_t signal_length, int64_t time, int steps, F f) const;

  // Spare lanes repeat the last row.
  int64_t row(int lane) const { return first_row_ + std::min(lane, size_ - 1); }

  const SnakeArgs& args_;
  int64_t first_row_;
  int size_;
};

// Runs the tasks for chunks of `span` steps of x, then adds up the parameters' cotangents.
// `cost` is roughly the cycles for one step.
void for_each_task(const ThreadPool&, const SnakeArgs&, int span, int cost,
                   const std::function<void(const RowTask&)>&);

}  // namespace jaxkern
