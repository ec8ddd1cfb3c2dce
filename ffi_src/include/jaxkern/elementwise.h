// Elementwise ops, as functors that each platform's skeleton maps over strided arrays.
//
// A functor has kInputs and kOutputs, and maps an array of one to an array of the other. It sees
// floats whatever their storage type. kBroadcasts asks for a fast path for inputs of stride 0.
#pragma once

#include "common/activations.h"
#include "common/dtype.h"
#include "common/pass.h"
#include "common/platform.h"
#include "common/walk.h"

namespace jaxkern {

// Past the first two, a null input reads as zeros. A null output is dropped, and an output may
// be an input. The innermost stride is 1, or 0 for an input that broadcasts.
struct ElementwiseArgs {
  static constexpr int kMaxInputs = 4, kMaxOutputs = 2;

  DType dtype;
  Walk<kMaxInputs + kMaxOutputs> walk;  // over the inputs, then the outputs
  const void* in[kMaxInputs];
  void* out[kMaxOutputs];
};

template <class T>
using Arithmetic = std::conditional_t<std::is_integral_v<T>, T, float>;

struct Add {
  static constexpr int kInputs = 2, kOutputs = 1;
  static constexpr bool kBroadcasts = true;

  template <class A>
  JAXKERN_INLINE std::array<A, 1> operator()(std::array<A, 2> in) const {
    return {A(in[0] + in[1])};
  }
};

// value * activation(gate). The inputs are the value and the gate, then their tangents or the
// result's cotangent.
template <Pass kPass, class Gate>
struct GatedUnit {
  static constexpr int kInputs = kPass == Pass::kForward ? 2 : kPass == Pass::kTangent ? 4 : 3;
  static constexpr int kOutputs = kPass == Pass::kCotangent ? 2 : 1;
  static constexpr bool kBroadcasts = false;

  JAXKERN_INLINE std::array<float, kOutputs> operator()(std::array<float, kInputs> in) const {
    const auto [gate, slope] = Gate{}(in[1]);
    if constexpr (kPass == Pass::kForward) {
      return {in[0] * gate};
    } else if constexpr (kPass == Pass::kTangent) {
      return {in[2] * gate + in[0] * (in[3] * slope)};
    } else {
      return {in[2] * gate, in[0] * (in[2] * slope)};
    }
  }
};

// These call `f.template operator()<T, Functor>()`. Integers add as unsigned, which wraps around.
template <class F>
void dispatch_add(DType dtype, F&& f) {
  const auto with_add = [&]<class T>() { f.template operator()<T, Add>(); };
  is_integer(dtype) ? dispatch_bits(size_of(dtype), with_add) : dispatch_float(dtype, with_add);
}

template <class F>
void dispatch_gated_unit(DType dtype, Pass pass, Activation activation, F&& f) {
  dispatch_activation(activation, [&]<class Gate>(Gate) {
    dispatch_pass(pass, [&]<Pass kPass>() {
      dispatch_float(dtype, [&]<class T>() { f.template operator()<T, GatedUnit<kPass, Gate>>(); });
    });
  });
}

void add(Executor, const ElementwiseArgs&);
void gated_unit(Executor, const ElementwiseArgs&, Pass, Activation);

}  // namespace jaxkern
