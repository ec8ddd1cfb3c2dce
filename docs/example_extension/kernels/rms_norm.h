// For each row x, with s = 1 / sqrt(mean(x²) + epsilon), y's gradient g and the weight w:
//
//   y            = x s w
//   x's gradient = s (g w - x s² mean(g w x))
//   w's gradient = the sum over the rows of g x s
//
// All arithmetic is in float32. Sums have a fixed order, so every call gives the same bits.
#pragma once

#include "jaxkern/call.h"

namespace rms_norm {

inline constexpr int kChunkRows = 64;  // in one partial sum of the weight's gradient

struct Inputs {
  jaxkern::Array x, weight;
  float epsilon;

  int64_t width() const { return weight.size(); }
  int64_t rows() const { return width() ? x.size() / width() : 0; }
  int64_t chunks() const { return jaxkern::ceil_div(rows(), kChunkRows); }

  // Calls `f(x, weight)` with pointers of their own types.
  template <class F>
  void dispatch(F f) const {
    jaxkern::dispatch_float(x.dtype, [&]<class T>() {
      jaxkern::dispatch_float(weight.dtype, [&]<class W>() {
        f(static_cast<const T*>(x.data), static_cast<const W*>(weight.data));
      });
    });
  }
};

struct Gradients {
  const void* y;
  void *x = nullptr, *weight = nullptr;  // null if it is not wanted
};

// cpu.cc and cuda.cu each define these. `scratch` has a float for each row, then a row for each
// chunk.
void forward(jaxkern::Executor, const Inputs&, void* y);
void backward(jaxkern::Executor, const Inputs&, Gradients, float* scratch);

}  // namespace rms_norm
