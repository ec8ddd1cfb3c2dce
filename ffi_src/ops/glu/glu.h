// Gated units as elementwise ops: the epilogue's nonlinearity, with no product before it.
#pragma once

#include "jaxkern/elementwise.h"
#include "jaxkern/nonlinearity.h"
#include "jaxkern/pass.h"

namespace jaxkern {

// The inputs are the value and the gate, then their tangents or the result's cotangent.
template <Pass kPass, class F>
struct GatedUnit {
  static constexpr int kInputs = kPass == Pass::kForward ? 2 : kPass == Pass::kTangent ? 4 : 3;
  static constexpr int kOutputs = kPass == Pass::kCotangent ? 2 : 1;
  static constexpr bool kBroadcasts = false;

  Nonlinearity nonlinearity;
  F activation;

  JAXKERN_INLINE std::array<float, kOutputs> operator()(std::array<float, kInputs> in) const {
    const Gated unit = nonlinearity.at(activation, in[0], in[1]);
    if constexpr (kPass == Pass::kForward) {
      return {unit.result()};
    } else if constexpr (kPass == Pass::kTangent) {
      return {unit.tangent(in[2], in[3])};
    } else {
      return unit.cotangents(in[2]);
    }
  }
};

// Calls `f.template operator()<T>(functor)`.
template <class Callback>
void dispatch_gated_unit(DType dtype, Pass pass, Nonlinearity nonlinearity, Callback&& f) {
  dispatch_activation(nonlinearity.activation, [&]<class F>(F activation) {
    dispatch_pass(pass, [&]<Pass kPass>() {
      dispatch_float(dtype, [&]<class T>() {
        f.template operator()<T>(GatedUnit<kPass, F>{nonlinearity, activation});
      });
    });
  });
}

void gated_unit(Executor, const ElementwiseArgs&, Pass, Nonlinearity);

}  // namespace jaxkern
