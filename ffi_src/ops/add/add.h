// Elementwise addition, with broadcasting.
#pragma once

#include "jaxkern/elementwise.h"

namespace jaxkern {

struct Add {
  static constexpr int kInputs = 2, kOutputs = 1;
  static constexpr bool kBroadcasts = true;

  template <class A>
  JAXKERN_INLINE std::array<A, 1> operator()(std::array<A, 2> in) const {
    return {A(in[0] + in[1])};
  }
};

// Calls `f.template operator()<T>()`. Integers add as unsigned, which wraps around.
template <class F>
void dispatch_addend(DType dtype, F&& f) {
  is_integer(dtype) ? dispatch_bits(size_of(dtype), f) : dispatch_float(dtype, f);
}

void add(Executor, const ElementwiseArgs&);

}  // namespace jaxkern
