// Activators are warps that rewrite a stage in shared memory, after it lands and before the
// consumers read it. These are the elementwise things that they do. stage_snake.cuh has the Snake.
//
// While tensor cores run, an activator issues about one instruction in three cycles, which bounds
// most activations. The piecewise linear ones have forms that need very few. Shared memory's
// bandwidth bounds those.
#pragma once

#include "jaxkern/vector.h"
#include "ops/conv/sm90/tiles.h"
#include "sm90/pair.cuh"
#include "sm90/tma.cuh"

namespace jaxkern::sm90 {

// Says that this thread has rewritten its part of a stage. wgmma reads through the same proxy as
// TMA.
__device__ __forceinline__ void hand_to_consumers(cutlass::arch::ClusterBarrier& activated) {
  cute::tma_store_fence();
  activated.arrive();
}

// max(x, slope x), for a slope in [0, 1], on both halves of a register at once. The slope is the
// sum of two 16-bit numbers, so the result is that of float32 arithmetic to within a last bit.
template <class T>
class Rectifier {
 public:
  __device__ __forceinline__ explicit Rectifier(float slope) : slope_(both(slope)) {
    // Truncated to 8 bits, which either type holds, so that neither part is negative.
    high_ = both(bit_cast<float>(bit_cast<uint32_t>(slope) & 0xffff0000));
    low_ = both(slope - __low2float(high_));
  }

  __device__ __forceinline__ static Pair<T> relu(Pair<T> pair) {
    return bit_cast<Pair<T>>(__hmax2_nan(bit_cast<Two>(pair), both(0)));
  }

  // The product is NaN for an infinite x if a part of the slope is zero. The maximum is then x.
  __device__ __forceinline__ Pair<T> leaky(Pair<T> pair) const {
    const Two x = bit_cast<Two>(pair);
    return bit_cast<Pair<T>>(__hmax2(x, __hfma2(x, high_, __hmul2(x, low_))));
  }

  __device__ __forceinline__ static Pair<T> relu_slope(Pair<T> pair) {
    return bit_cast<Pair<T>>(__hgt2(bit_cast<Two>(pair), both(0)));
  }

  __device__ __forceinline__ Pair<T> leaky_slope(Pair<T> pair) const {
    return bit_cast<Pair<T>>(__hmax2(slope_, __hgeu2(bit_cast<Two>(pair), both(0))));
  }

 private:
  using Two = std::conditional_t<std::is_same_v<T, Float16>, __half2, __nv_bfloat162>;

  __device__ __forceinline__ static Two both(float x) { return bit_cast<Two>(Pair<T>::of(x, x)); }

  Two slope_, high_, low_;
};

template <>
class Rectifier<float> {
 public:
  __device__ __forceinline__ explicit Rectifier(float slope) : slope_(slope) {}

  __device__ __forceinline__ static Pair<float> relu(Pair<float> pair) {
    return Pair<float>::of(Relu{}(pair.values.x).value, Relu{}(pair.values.y).value);
  }

  __device__ __forceinline__ Pair<float> leaky(Pair<float> pair) const {
    const auto [x, y] = pair.values;
    return Pair<float>::operand(fmaxf(x, slope_ * x), fmaxf(y, slope_ * y));
  }

  __device__ __forceinline__ static Pair<float> relu_slope(Pair<float> pair) {
    return Pair<float>::of(Relu{}(pair.values.x).slope, Relu{}(pair.values.y).slope);
  }

  __device__ __forceinline__ Pair<float> leaky_slope(Pair<float> pair) const {
    return Pair<float>::of(LeakyRelu{slope_}(pair.values.x).slope,
                           LeakyRelu{slope_}(pair.values.y).slope);
  }

 private:
  float slope_;
};

// One thread of the kWarps that share a stage. It takes every so many chunks of 16 bytes, so the
// swizzle, which only reorders the chunks of a line, makes no difference to it.
template <class T, int kWarps>
struct Activator {
  int warp;  // among those

  // Replaces each element with its activation, as an operand for tensor cores, or with its slope.
  __device__ __forceinline__ void rewrite(char* stage, int lines, const Activation& activation,
                                          bool wants_slope = false) const {
    if (is_rectifier(activation)) {
      const Rectifier<T> f(activation.negative_slope);
      const auto each = [&](auto g) { map<kRectifierAhead>(stage, lines, g); };
      if (activation == Activation::kRelu) {
        return wants_slope ? each([&](Pair<T> x) { return f.relu_slope(x); })
                           : each([&](Pair<T> x) { return f.relu(x); });
      }
      return wants_slope ? each([&](Pair<T> x) { return f.leaky_slope(x); })
                         : each([&](Pair<T> x) { return f.leaky(x); });
    }
    dispatch_activation(activation, [&](auto f) {
      const auto each = [&](auto g) {
        map<1>(stage, lines, [&](Pair<T> pair) { return g(pair.floats()); });
      };
      wants_slope ? each([&](float2 x) { return Pair<T>::of(f(x.x).slope, f(x.y).slope); })
                  : each([&](float2 x) { return Pair<T>::operand(f(x.x).value, f(x.y).value); });
    });
  }

  // Zeros the lines from number `kept` on. A thread clears the same chunks that it activates.
  __device__ __forceinline__ void clear(char* stage, int lines, int kept) const {
    if (kept >= lines) return;
#pragma unroll 1
    for (int chunk = first_chunk(); chunk < lines * kLineChunks; chunk += kThreads) {
      if (chunk / kLineChunks >= kept) reinterpret_cast<uint4*>(stage)[chunk] = {};
    }
  }

 private:
  using Chunk = Vector<Pair<T>>;
  static constexpr int kRectifierAhead = 3;  // as many as its registers hold
  static constexpr int kThreads = kWarps * kWarp, kLineChunks = kLineBytes / kChunkBytes;

  __device__ __forceinline__ int first_chunk() const { return warp * kWarp + threadIdx.x % kWarp; }

  // No other warp hides an activator's latencies, so it loads kAhead chunks before their turn.
  template <int kAhead, class F>
  __device__ __forceinline__ void map(char* stage, int lines, F f) const {
    uint4* at = reinterpret_cast<uint4*>(stage) + first_chunk();
    int left = lines * kLineChunks - first_chunk();
    uint4 loaded[kAhead] = {};
#pragma unroll
    for (int i = 0; i < kAhead; ++i) {
      if (i * kThreads < left) loaded[i] = at[i * kThreads];
    }
#pragma unroll 1
    for (; left > 0; left -= kAhead * kThreads, at += kAhead * kThreads) {
#pragma unroll
      for (int i = 0; i < kAhead; ++i) {
        Chunk chunk = bit_cast<Chunk>(loaded[i]);
#pragma unroll
        for (int j = 0; j < Chunk::kSize; ++j) chunk[j] = f(chunk[j]);
        if ((kAhead + i) * kThreads < left) loaded[i] = at[(kAhead + i) * kThreads];
        if (i * kThreads < left) at[i * kThreads] = bit_cast<uint4>(chunk);
      }
    }
  }
};

}  // namespace jaxkern::sm90
