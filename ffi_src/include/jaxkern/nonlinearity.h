// The arithmetic of every epilogue and gated unit, with its derivatives:
//
//   plain  y = activation(z[0])
//   gated  y = (clip(z[0], -limit, limit) + value_offset) * activation(min(z[1], limit)),
//          where z[0] is the value and z[1] the gate
#pragma once

#include <array>
#include <string>

#include "jaxkern/activations.h"

namespace jaxkern {

// A gated unit at one point.
struct Gated {
  Activated value, gate;

  JAXKERN_INLINE float result() const { return value.value * gate.value; }

  JAXKERN_INLINE float tangent(float of_value, float of_gate) const {
    return of_value * value.slope * gate.value + value.value * (of_gate * gate.slope);
  }

  // Of the value and of the gate.
  JAXKERN_INLINE std::array<float, 2> cotangents(float of_result) const {
    return {of_result * gate.value * value.slope, value.value * (of_result * gate.slope)};
  }
};

// A parameter of the unit is a field here, and an attribute in `take_nonlinearity`.
struct Nonlinearity {
  Activation activation;
  bool gated;
  float limit = INFINITY, value_offset = 0;

  JAXKERN_INLINE int sides() const { return gated ? 2 : 1; }

  // The two sides before any activation. As in torch's `clamp`, the slope at the limit is 1.
  JAXKERN_INLINE Activated value(float z) const {
    return {copysignf(gate(fabsf(z)), z) + value_offset, fabsf(z) > limit ? 0.0f : 1.0f};
  }
  JAXKERN_INLINE float gate(float z) const {
#ifdef __CUDA_ARCH__
    // A comparison takes a predicate, and ptxas makes loads wait in turn when it is short of those.
    asm("min.NaN.f32 %0, %0, %1;" : "+f"(z) : "f"(limit));
    return z;
#else
    return z > limit ? limit : z;
#endif
  }

  // `f` is the functor that `dispatch_activation` gives.
  template <class F>
  JAXKERN_INLINE Gated at(F f, float value_z, float gate_z) const {
    const auto [activated, slope] = f(gate(gate_z));
    return {value(value_z), {activated, gate_z > limit ? 0 : slope}};
  }

  // Whether `value` or `gate` may change its argument.
  JAXKERN_INLINE bool adjusts() const { return limit != INFINITY || value_offset != 0; }
};

class Call;

// From the attributes `<prefix>activation`, which may be absent, and `<prefix>negative_slope`.
Activation take_activation(const Call&, const std::string& prefix = "");

// From a call's attributes. Only an epilogue may have the activation "none".
Nonlinearity take_nonlinearity(const Call&, bool gated, bool may_be_none = false);

}  // namespace jaxkern
