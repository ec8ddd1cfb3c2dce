// The three kernels of a non-linear op.
#pragma once

namespace jaxkern {

enum class Pass {
  kForward,    // y = f(x)
  kTangent,    // the Jacobian at x times a tangent of x
  kCotangent,  // its transpose times a cotangent of y
};

template <class F>
decltype(auto) dispatch_pass(Pass pass, F&& f) {
  switch (pass) {
    case Pass::kForward: return f.template operator()<Pass::kForward>();
    case Pass::kTangent: return f.template operator()<Pass::kTangent>();
    default: return f.template operator()<Pass::kCotangent>();
  }
}

}  // namespace jaxkern
