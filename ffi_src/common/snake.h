// The Snake launchers' arguments.
#pragma once

#include "common/dtype.h"
#include "common/pass.h"
#include "common/platform.h"

namespace jaxkern {

// One row's sums towards the cotangents of alpha and beta, or a part of them.
template <class V>
struct ParameterSums {
  V alpha, beta;
};

// Signals are [outer, time, inner]; parameters have one float per row, [outer, inner].
// A null tangent is zero, and a null cotangent is not wanted.
struct SnakeArgs {
  Pass pass;
  DType dtype;
  Rows rows;
  bool log_scale;
  const void* x;
  const float *alpha, *beta;
  const void* seed;  // the tangent of x, or the cotangent of y
  const float *alpha_tangent, *beta_tangent;
  void* out;  // y, its tangent, or the cotangent of x
  float *alpha_cotangent, *beta_cotangent;
  // Workspace for the parameter cotangents: `slots` partial sums for each row, one for every
  // kBytesPerSlot bytes of it. The workspace thus takes 3% of the signal's size.
  ParameterSums<float>* partial_sums;
  int64_t slots;

  static constexpr int64_t kBytesPerSlot = 256;
};

inline constexpr int kTaps = 12;

struct SnakeFilters {
  float up[kTaps];  // with the gain of 2 that upsampling needs
  float down[kTaps];
};

void anti_alias_snake(Executor, const SnakeArgs&, const SnakeFilters&);

}  // namespace jaxkern
