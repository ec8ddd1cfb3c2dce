// How threads share lines that cannot move in 16-byte vectors.
//
// Narrow loads reach the memory's speed only if each thread has many in flight, and finds their
// addresses cheaply. So a warp takes a span of one line, and a thread every 32nd unit of that.
#pragma once

#include "jaxkern/cuda/launch.cuh"
#include "jaxkern/vector.h"

namespace jaxkern {

class Comb {
 public:
  static constexpr int kTeeth = 8, kSpan = kTeeth * kWarp;

  // Shorter lines would leave most teeth idle.
  static bool suits(int64_t units) { return units >= 3 * kWarp && units < 1 << 30; }
  static int64_t threads_for(int64_t units) { return ceil_div(units, kSpan) * kWarp; }

  Comb() = default;

  // For thread number `thread` of those that take a line of `units`.
  __device__ __forceinline__ Comb(int thread, int units)
      : first_(thread / kWarp * kSpan + thread % kWarp), left_(units - first_) {}

  __device__ __forceinline__ int first() const { return first_; }

  // How many teeth are inside the line. It may be negative, or more than there are.
  __device__ __forceinline__ int teeth() const { return (left_ + kWarp - 1) >> 5; }

  // Teeth past the end of the line hold zeros.
  template <class Unit>
  __device__ __forceinline__ Vector<Unit, kTeeth> load(const Unit* line) const {
    Unit held[kTeeth];
#pragma unroll
    for (int i = 0; i < kTeeth; ++i)
      held[i] = i * kWarp < left_ ? (line + first_)[i * kWarp] : Unit{};
    return bit_cast<Vector<Unit, kTeeth>>(held);
  }

  template <class Unit>
  __device__ __forceinline__ void store(Unit* line, const Vector<Unit, kTeeth>& held) const {
#pragma unroll
    for (int i = 0; i < kTeeth; ++i) {
      if (i * kWarp < left_) (line + first_)[i * kWarp] = held[i];
    }
  }

  // A null `from` stands for a line of `fill`.
  template <class Unit>
  __device__ __forceinline__ void copy(Unit* to, const Unit* from, Unit fill) const {
    store(to,
          from ? load(from) : Vector<Unit, kTeeth>{fill, fill, fill, fill, fill, fill, fill, fill});
  }

 private:
  int first_, left_;
};

}  // namespace jaxkern
