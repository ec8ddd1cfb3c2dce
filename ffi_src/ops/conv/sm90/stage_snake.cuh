// The plain Snake, applied in place to a stage of the signal.
//
// A lane keeps to two channels, so it needs few registers. Activators work in pairs, each of
// which takes a run of lines. In it, one takes the first four of every eight, which is the
// swizzle's period, and the other the rest. Zeros stay zeros, so the padding needs no care.
#pragma once

#include "ops/conv/conv.h"
#include "sm90/box.h"
#include "sm90/pair.cuh"

namespace jaxkern::sm90 {

template <class T>
class StageSnake {
 public:
  // For the lines that start at that input.
  __device__ __forceinline__ StageSnake(const InputSnake& snake, int input, int inputs) {
    const int first = min(input + 2 * int(threadIdx.x % kLineLanes), inputs - 2);
    k_[0] = snake.coefficients(first), k_[1] = snake.coefficients(first + 1);
  }

  // `lines` is a multiple of 8. Those from number `kept` on become zeros. No other warp hides an
  // activator's latencies, so each turn of the loop starts the sines that the next will use.
  template <int kActivators>
  __device__ __forceinline__ void apply(char* stage, int lines, int kept, int activator) const {
    const auto boundary = [&](unsigned run) { return lines / 8u * run / (kActivators / 2) * 8; };
    const int first = boundary(activator / 2), end = boundary(activator / 2 + 1);
    const int lane = threadIdx.x % kWarp, own_line = activator % 2 * kOwnLines + lane / kLineLanes;
    const int in_line = lane % kLineLanes * sizeof(Pair<T>);
    const auto pair = [&](int group, int i) -> Pair<T>& {
      const int line = own_line + i * kWarpLines;
      return *reinterpret_cast<Pair<T>*>(stage + (group + line) * kLineBytes +
                                         (in_line ^ line * kChunkBytes));
    };
    Pending pending[kPairs];
#pragma unroll
    for (int i = 0; i < kPairs; ++i) pending[i] = begin(pair(first, i));
#pragma unroll 1
    for (int group = first + 8; group < end; group += 8) {
      Pair<T> loaded[kPairs];
#pragma unroll
      for (int i = 0; i < kPairs; ++i) loaded[i] = pair(group, i);
#pragma unroll
      for (int i = 0; i < kPairs; ++i) pair(group - 8, i) = finish(pending[i]);
#pragma unroll
      for (int i = 0; i < kPairs; ++i) pending[i] = begin(loaded[i]);
    }
#pragma unroll
    for (int i = 0; i < kPairs; ++i) pair(end - 8, i) = finish(pending[i]);
    __syncwarp();
#pragma unroll 1
    for (int line = max(kept, first); line < end; ++line) {
      if (line / kOwnLines % 2 != activator % 2) continue;
      reinterpret_cast<uint32_t*>(stage + line * kLineBytes)[lane] = 0;
    }
  }

 private:
  static constexpr int kLineLanes = kLineBytes / sizeof(Pair<T>), kWarpLines = kWarp / kLineLanes;
  static constexpr int kOwnLines = 4, kPairs = kOwnLines / kWarpLines;

  struct Pending {
    float2 x, sine;
  };

  // The hardware's sine errs by far less than TF32 rounds.
  __device__ __forceinline__ Pending begin(Pair<T> pair) const {
    const float2 x = pair.floats();
    return {x, {__sinf(k_[0].alpha * x.x), __sinf(k_[1].alpha * x.y)}};
  }

  __device__ __forceinline__ Pair<T> finish(Pending p) const {
    return Pair<T>::operand(k_[0].value(p.x.x, p.sine.x), k_[1].value(p.x.y, p.sine.y));
  }

  SnakeCoefficients<float> k_[2];
};

}  // namespace jaxkern::sm90
