// Adds a cotangent's addend in a pass of its own, for the kernels that do not.
#pragma once

#include "ops/add/add.h"
#include "ops/snake/snake.h"

namespace jaxkern {

inline void add_addend(Executor executor, const SnakeArgs& args) {
  if (!args.addend) return;
  ElementwiseArgs sum{args.dtype, {}, {args.out, args.addend}, {args.out}};
  ElementwiseArgs::Arrays::Offsets strides{1, 1};
  strides[ElementwiseArgs::kFirstOutput] = 1;
  sum.walk.add_axis(args.rows.outer * args.rows.length * args.rows.inner, strides);
  add(executor, sum);
}

}  // namespace jaxkern
