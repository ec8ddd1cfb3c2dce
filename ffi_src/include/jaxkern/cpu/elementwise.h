// The elementwise skeleton on the CPU. A task widens a block of each input, maps the functor in a
// loop that the compiler vectorises, and narrows the results.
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
struct Buffers {
  A in[ElementwiseArgs::kMaxInputs][kBlock], out[ElementwiseArgs::kMaxOutputs][kBlock];
};

template <class Functor, class A>
void apply(Functor functor, Buffers<A>& buffers, int count) {
  vectorised([functor, &buffers, count] {
    for (int i = 0; i < count; ++i) {
      std::array<A, Functor::kInputs> operands;
      for (int k = 0; k < Functor::kInputs; ++k) operands[k] = buffers.in[k][i];
      const auto results = functor(operands);
      for (int k = 0; k < Functor::kOutputs; ++k) buffers.out[k][i] = results[k];
    }
  });
}

// Compiled once for each T, whatever the functor.
template <class T, class A>
void map(const ThreadPool& pool, const ElementwiseArgs& args, int inputs,
         const std::function<void(Buffers<A>&, int)>& apply) {
  const int64_t width = args.walk.size(0), blocks = ceil_div(width, kBlock);
  const auto& strides = args.walk.stride(0);
  const int64_t cost = 100 + 4 * std::min<int64_t>(width, kBlock);
  parallel_for(pool, args.walk.count() / width * blocks, cost, [&](int64_t task) {
    const int64_t start = task % blocks * kBlock;
    const int count = std::min<int64_t>(width - start, kBlock);
    const auto offsets = args.walk[task / blocks * width + start];
    Buffers<A> buffers;
    for (int k = 0; k < inputs; ++k) {
      if (args.in[k]) {
        convert(buffers.in[k], 1, static_cast<const T*>(args.in[k]) + offsets[k], strides[k],
                count);
      } else {
        std::fill_n(buffers.in[k], count, 0);
      }
    }
    apply(buffers, count);
    for (int k = 0; k < ElementwiseArgs::kMaxOutputs; ++k) {
      if (!args.out[k]) continue;
      convert(static_cast<T*>(args.out[k]) + offsets[kFirstOutput + k], strides[kFirstOutput + k],
              buffers.out[k], 1, count);
    }
  });
}

}  // namespace elementwise

template <class T, class Functor>
void map_elements(Executor pool, const ElementwiseArgs& args, Functor functor) {
  elementwise::map<T, Arithmetic<T>>(pool, args, Functor::kInputs, [=](auto& buffers, int count) {
    elementwise::apply(functor, buffers, count);
  });
}

}  // namespace jaxkern
