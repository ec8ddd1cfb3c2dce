// The arithmetic of every epilogue and gated unit, with its derivatives:
//
//   plain  y = activation(z[0])
//   gated  y = z[0] * activation(z[1]), where z[0] is the value and z[1] the gate
#pragma once

#include <array>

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

// Kernels pass each z through `activate` or `value`. So a parameter, such as a limit, is a field
// here that those two read, and an attribute in `take_nonlinearity`.
struct Nonlinearity {
  Activation activation;
  bool gated;

  JAXKERN_INLINE int sides() const { return gated ? 2 : 1; }

  // `f` is the functor that `dispatch_activation` gives.
  template <class F>
  JAXKERN_INLINE Activated activate(F f, float z) const {
    return f(z);
  }

  JAXKERN_INLINE Activated value(float z) const { return {z, 1}; }

  template <class F>
  JAXKERN_INLINE Gated at(F f, float value_z, float gate_z) const {
    return {value(value_z), activate(f, gate_z)};
  }
};

class Call;

// From a call's attributes. Only a product's epilogue may have the activation "none".
Nonlinearity take_nonlinearity(const Call&, bool gated, bool may_be_none = false);

}  // namespace jaxkern
