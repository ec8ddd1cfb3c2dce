// Loads one tap's weights, for a line of inputs and a tile's columns.
#pragma once

#include "ops/conv/conv.h"
#include "ops/conv/sm90/signal.cuh"

namespace jaxkern::sm90 {

// The box has a line for each output if the weights are transposed, and otherwise for each input.
template <class T>
CUtensorMap make_weights_map(const ConvArgs& args, int box_lines) {
  return make_tensor_map<Loaded<T>>(args.weights, args.window.taps,
                                    args.transposed ? args.outputs : args.group_inputs(),
                                    args.weights.pitch, box_lines);
}

struct TapCorner {
  int output, input, tap;
};

__device__ __forceinline__ void load_tap(const CUtensorMap& map, bool transposed, int columns,
                                         int box_lines, LoadBarrier& landed, char* to,
                                         TapCorner from) {
  if (transposed) return tma_load(map, landed, to, {from.input, from.output, from.tap});
  for (int box = 0; box * kBox < columns; ++box) {
    tma_load(map, landed, to + box * box_lines * kLineBytes,
             {from.output + box * kBox, from.input, from.tap});
  }
}

// Calls `f.template operator()<slices>()` with as many of a line's slices as hold `depth` inputs.
template <class F>
__device__ __forceinline__ void dispatch_slices(int depth, int slice, F f) {
  if (depth > 3 * slice) return f.template operator()<4>();
  if (depth > 2 * slice) return f.template operator()<3>();
  f.template operator()<2>();
}

}  // namespace jaxkern::sm90
