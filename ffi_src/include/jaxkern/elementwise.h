// Elementwise ops, as functors that each platform's skeleton maps over strided arrays. The
// skeletons are `map_elements` in cpu/elementwise.h and cuda/elementwise.cuh.
//
// A functor has kInputs and kOutputs, and maps an array of one to an array of the other. It sees
// floats whatever their storage type, and may hold parameters. kBroadcasts asks for a fast path for
// inputs of stride 0.
#pragma once

#include "jaxkern/dtype.h"
#include "jaxkern/platform.h"
#include "jaxkern/walk.h"

namespace jaxkern {

// Past the first two, a null input reads as zeros. A null output is dropped, and an output may
// be an input.
struct ElementwiseArgs {
  static constexpr int kMaxInputs = 4, kMaxOutputs = 2, kFirstOutput = kMaxInputs;
  using Arrays = Walk<kMaxInputs + kMaxOutputs>;  // the inputs, then the outputs

  DType dtype;
  Arrays walk;
  const void* in[kMaxInputs];
  void* out[kMaxOutputs];
};

template <class T>
using Arithmetic = std::conditional_t<std::is_integral_v<T>, T, float>;

}  // namespace jaxkern
