// The elementwise skeleton on the CPU. A task widens a block of each input, maps the functor in a
// loop that the compiler vectorises, and narrows the results. A block that is already wide and
// contiguous stays where it is.
#pragma once

#include <algorithm>

#include "jaxkern/cpu/parallel.h"
#include "jaxkern/elementwise.h"

namespace jaxkern {
namespace elementwise {

inline constexpr int kBlock = 512;  // elements: all of a task's buffers stay in the L1 cache
inline constexpr int kFirstOutput = ElementwiseArgs::kFirstOutput;

template <class To, class From>
void convert(To* to, int64_t to_stride, const From* from, int64_t from_stride, int count) {
  vectorised([=] {
    if (to_stride == 1 && from_stride == 1) {
      for (int i = 0; i < count; ++i) to[i] = To(from[i]);
    } else {
      for (int i = 0; i < count; ++i) to[i * to_stride] = To(from[i * from_stride]);
    }
  });
}

template <class A>
struct Blocks {
  const A* in[ElementwiseArgs::kMaxInputs];
  A* out[ElementwiseArgs::kMaxOutputs];
};

template <class Functor, class A>
void apply(Functor functor, Blocks<A> blocks, int count) {
  vectorised([=] {
#pragma GCC ivdep  // a result may take an operand's place, but only element for element
    for (int i = 0; i < count; ++i) {
      std::array<A, Functor::kInputs> operands;
      for (int k = 0; k < Functor::kInputs; ++k) operands[k] = blocks.in[k][i];
      const auto results = functor(operands);
      for (int k = 0; k < Functor::kOutputs; ++k) blocks.out[k][i] = results[k];
    }
  });
}

// Compiled once for each T, whatever the functor.
template <class T, class A>
void map(const ThreadPool& pool, const ElementwiseArgs& args, int inputs,
         const std::function<void(Blocks<A>, int)>& apply) {
  const int64_t width = args.walk.size(0), per_line = ceil_div(width, kBlock);
  const auto& strides = args.walk.stride(0);
  const int64_t cost = 100 + 4 * std::min<int64_t>(width, kBlock);
  parallel_for(pool, args.walk.count() / width * per_line, cost, [&](int64_t task) {
    const int64_t start = task % per_line * kBlock;
    const int count = std::min<int64_t>(width - start, kBlock);
    const auto offsets = args.walk[task / per_line * width + start];
    const auto stays = [&](int array) { return std::is_same_v<T, A> && strides[array] == 1; };
    A in[ElementwiseArgs::kMaxInputs][kBlock], out[ElementwiseArgs::kMaxOutputs][kBlock];
    Blocks<A> blocks{};
    for (int k = 0; k < inputs; ++k) {
      blocks.in[k] = in[k];
      if (!args.in[k]) {
        std::fill_n(in[k], count, 0);
      } else if (stays(k)) {
        blocks.in[k] = static_cast<const A*>(args.in[k]) + offsets[k];
      } else {
        convert(in[k], 1, static_cast<const T*>(args.in[k]) + offsets[k], strides[k], count);
      }
    }
    for (int k = 0; k < ElementwiseArgs::kMaxOutputs; ++k) {
      const bool is_direct = args.out[k] && stays(kFirstOutput + k);
      blocks.out[k] = is_direct ? static_cast<A*>(args.out[k]) + offsets[kFirstOutput + k] : out[k];
    }
    apply(blocks, count);
    for (int k = 0; k < ElementwiseArgs::kMaxOutputs; ++k) {
      if (!args.out[k] || stays(kFirstOutput + k)) continue;
      convert(static_cast<T*>(args.out[k]) + offsets[kFirstOutput + k], strides[kFirstOutput + k],
              out[k], 1, count);
    }
  });
}

}  // namespace elementwise

template <class T, class Functor>
void map_elements(Executor pool, const ElementwiseArgs& args, Functor functor) {
  elementwise::map<T, Arithmetic<T>>(pool, args, Functor::kInputs, [=](auto blocks, int count) {
    elementwise::apply(functor, blocks, count);
  });
}

}  // namespace jaxkern
