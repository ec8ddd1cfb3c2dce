// One launch splits both operands, and applies any activation to x, at the speed of memory. A
// thread takes 8 elements.
#include "jaxkern/cuda/launch.cuh"
#include "ops/conv/sm90/high_and_low.h"

namespace jaxkern::sm90 {
namespace {

constexpr int kThreads = 256;
using Parts = Vector<BFloat16>;
using Floats = Vector<float>;

struct Split {
  const Floats* from;
  Parts* to;
  int64_t vectors;  // of each part
  Activation activation;
};

__global__ void __launch_bounds__(kThreads) split_kernel(Split first, Split second) {
  int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  const Split split = index < first.vectors ? first : second;
  if (index >= first.vectors) index -= first.vectors;
  if (index >= split.vectors) return;
  Floats loaded[] = {split.from[2 * index], split.from[2 * index + 1]};
  dispatch_activation(split.activation, [&](auto f) {
#pragma unroll
    for (Floats& four : loaded) {
#pragma unroll
      for (int i = 0; i < Floats::kSize; ++i) four[i] = f(four[i]).value;
    }
  });
  Parts high, low;
#pragma unroll
  for (int i = 0; i < Parts::kSize; ++i) {
    constexpr float kLargest = 0x1.fep127f;  // of bfloat16. A finite value must not round past it.
    const float x = loaded[i / Floats::kSize][i % Floats::kSize];
    high[i] = BFloat16(isfinite(x) ? fminf(fmaxf(x, -kLargest), kLargest) : x);
    low[i] = BFloat16(isfinite(x) ? x - float(high[i]) : 0);
  }
  split.to[index] = high;
  split.to[split.vectors + index] = low;
}

}  // namespace

WeightGradientArgs split_into_high_and_low(Executor stream, WeightGradientArgs args) {
  const auto place = [&](Matrix& signal, int64_t steps, Activation activation) {
    const int64_t vectors = args.batch * steps * signal.pitch / Parts::kSize;
    const Split split{static_cast<Floats*>(signal.data), args.workspace.take<Parts>(2 * vectors),
                      vectors, activation};
    signal = {split.to, signal.pitch, steps * signal.pitch};
    return split;
  };
  const Split x = place(args.x, args.x_steps, args.input_activation);
  const Split g = place(args.y_cotangent, args.y_steps, {});
  launch(split_kernel, {ceil_div(x.vectors + g.vectors, kThreads), kThreads}, stream, x, g);
  args.dtype = DType::kBFloat16, args.input_activation = {};
  return args;
}

}  // namespace jaxkern::sm90
