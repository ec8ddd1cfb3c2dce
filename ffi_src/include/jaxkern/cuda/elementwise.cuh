// The elementwise skeleton. Memory bounds it, so each thread keeps at least 16 bytes of each array
// in flight, and finds their addresses with one set of divisions. There are three ways to do that:
//
//   vectors  One vector, where every run of elements is aligned.
//   combs    Every 32nd element of a span of one run, where runs are long.
//   slabs    The same element of eight slabs, which are cut across the outermost axis.
#pragma once

#include <algorithm>

#include "jaxkern/cuda/comb.cuh"
#include "jaxkern/elementwise.h"

namespace jaxkern {
namespace elementwise {

inline constexpr int kThreads = 256;
inline constexpr int kFirstOutput = ElementwiseArgs::kFirstOutput;

using Arrays = ElementwiseArgs::Arrays;

// A thread's first vector in each array, and how many vectors it has.
struct Share {
  Arrays::Offsets offsets;
  int count;
};

template <class T>
struct Vectors {
  static constexpr int kWidth = Vector<T>::kSize, kCount = 1;

  int64_t threads;  // one for each point of a coarsened walk

  __device__ Share share(const Arrays& walk, int64_t thread) const { return {walk[thread], 1}; }
  __device__ int64_t step(int, bool) const { return 0; }
};

struct Combs {
  static constexpr int kWidth = 1, kCount = Comb::kTeeth;

  Divisor<uint64_t> per_run;
  int64_t threads;

  explicit Combs(const Arrays& walk)
      : per_run(Comb::threads_for(walk.size(0))),
        threads(walk.count() / walk.size(0) * per_run.value()) {}

  // Idle teeth cost as many instructions as busy ones. A second output leaves more time for those,
  // and makes the scattered stores of slabs dearer.
  static bool suit(int64_t run, int outputs) {
    const double busy = double(run) / round_up(run, Comb::kSpan);
    return Comb::suits(run) && busy >= (outputs > 1 ? 0.5 : 0.875);
  }

  __device__ Share share(const Arrays& walk, int64_t thread) const {
    const auto [run, in_run] = per_run.divide(thread);
    const Comb comb(in_run, walk.size(0));
    return {walk[run * walk.size(0) + comb.first()], comb.teeth()};
  }

  __device__ int64_t step(int, bool is_splat) const { return is_splat ? 0 : kWarp; }
};

struct Slabs {
  static constexpr int kWidth = 1, kCount = 8;

  int64_t threads;  // one for each point of a slab. The last slabs may be short or empty.
  Divisor<uint64_t> points;
  Arrays::Offsets steps;

  explicit Slabs(const Arrays& walk) {
    const int axis = std::max(walk.rank() - 1, 0);
    int64_t thickness = ceil_div(walk.size(axis), kCount);
    if (thickness >= 1024) thickness = round_up(thickness, 64);  // so that all are aligned alike
    threads = walk.count() / walk.size(axis) * thickness;
    points = Divisor<uint64_t>(threads);
    for (size_t k = 0; k < steps.size(); ++k) steps[k] = thickness * walk.stride(axis)[k];
  }

  __device__ Share share(const Arrays& walk, int64_t thread) const {
    return {walk[thread], int(points.divide(walk.count() - 1 - thread).quotient) + 1};
  }

  __device__ int64_t step(int array, bool) const { return steps[array]; }
};

// An input with its bit in `splats` is constant along a run.
template <class T, class Functor, class Layout>
__global__ void __launch_bounds__(kThreads)
    elementwise_kernel(const __grid_constant__ ElementwiseArgs args,
                       const __grid_constant__ Layout layout, Functor functor, unsigned splats) {
  constexpr int kWidth = Layout::kWidth, kCount = Layout::kCount;
  using Elements = Vector<T, kWidth>;
  const int64_t thread = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  if (thread >= layout.threads) return;
  const Share share = layout.share(args.walk, thread);

  Elements in[kCount][Functor::kInputs];
#pragma unroll
  for (int k = 0; k < Functor::kInputs; ++k) {
    const bool is_splat = Functor::kBroadcasts && splats >> k & 1;
    const int count = k < 2 || args.in[k] ? share.count : 0;
    const T* from = static_cast<const T*>(args.in[k]) + share.offsets[k];
#pragma unroll
    for (int s = 0; s < kCount; ++s, from += layout.step(k, is_splat)) {
      if constexpr (kWidth == 1) {
        in[s][k][0] = s < count ? *from : T{};
      } else if (is_splat) {
#pragma unroll
        for (int i = 0; i < kWidth; ++i) in[s][k][i] = *from;
      } else {
        in[s][k] = {};
        if (count) in[s][k] = Elements::load(from);
      }
    }
  }

  T* to[Functor::kOutputs];
#pragma unroll
  for (int k = 0; k < Functor::kOutputs; ++k) {
    to[k] = static_cast<T*>(args.out[k]) + share.offsets[kFirstOutput + k];
  }
#pragma unroll
  for (int s = 0; s < kCount; ++s) {
    Elements out[Functor::kOutputs];
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      std::array<Arithmetic<T>, Functor::kInputs> operands;
#pragma unroll
      for (int k = 0; k < Functor::kInputs; ++k) operands[k] = Arithmetic<T>(in[s][k][i]);
      const auto results = functor(operands);
#pragma unroll
      for (int k = 0; k < Functor::kOutputs; ++k) out[k][i] = T(results[k]);
    }
#pragma unroll
    for (int k = 0; k < Functor::kOutputs; ++k) {
      if ((Functor::kOutputs == 1 || args.out[k]) && s < share.count) out[k].store(to[k]);
      to[k] += layout.step(kFirstOutput + k, false);
    }
  }
}

// Whether each array's runs are consecutive elements, or one that repeats. Slabs alone take others.
inline bool has_dense_runs(const Arrays& walk) {
  return std::ranges::all_of(walk.stride(0), [](int64_t stride) { return stride <= 1; });
}

// Whether every run starts on a vector of `width` elements. A lone run may end in part of one.
inline bool is_aligned(const ElementwiseArgs& args, int width, unsigned splats) {
  const Arrays& walk = args.walk;
  if (walk.size(0) < width || (walk.rank() > 1 && walk.size(0) % width != 0)) return false;
  for (int k = 0; k < kFirstOutput + ElementwiseArgs::kMaxOutputs; ++k) {
    const void* const array = k < kFirstOutput ? args.in[k] : args.out[k - kFirstOutput];
    if (!array || splats >> k & 1) continue;
    if (widest_unit(array) < 16) return false;
    for (int axis = 1; axis < walk.rank(); ++axis) {
      if (walk.stride(axis)[k] % width != 0) return false;
    }
  }
  return true;
}

// The last `count` points of a lone run.
template <class T>
ElementwiseArgs tail(const ElementwiseArgs& args, int64_t count) {
  const auto offsets = args.walk[args.walk.count() - count];
  ElementwiseArgs rest{args.dtype, {}, {}, {}};
  rest.walk.add_axis(count, args.walk.stride(0));
  for (int k = 0; k < kFirstOutput; ++k) {
    if (args.in[k]) rest.in[k] = static_cast<const T*>(args.in[k]) + offsets[k];
  }
  for (int k = 0; k < ElementwiseArgs::kMaxOutputs; ++k) {
    if (args.out[k]) rest.out[k] = static_cast<T*>(args.out[k]) + offsets[kFirstOutput + k];
  }
  return rest;
}

}  // namespace elementwise

template <class T, class Functor>
void map_elements(Executor stream, const ElementwiseArgs& args, Functor functor) {
  using namespace elementwise;
  if (args.walk.count() == 0) return;
  unsigned splats = 0;
  for (int k = 0; Functor::kBroadcasts && k < Functor::kInputs; ++k) {
    splats |= (args.walk.stride(0)[k] == 0) << k;
  }
  const auto map = [&]<class Layout>(const ElementwiseArgs& part, Layout layout) {
    launch(elementwise_kernel<T, Functor, Layout>, {ceil_div(layout.threads, kThreads), kThreads},
           stream, part, layout, functor, splats);
  };

  constexpr int kWidth = Vectors<T>::kWidth;
  if (!has_dense_runs(args.walk)) return map(args, Slabs(args.walk));
  if (!is_aligned(args, kWidth, splats)) {
    return Combs::suit(args.walk.size(0), Functor::kOutputs) ? map(args, Combs(args.walk))
                                                             : map(args, Slabs(args.walk));
  }
  ElementwiseArgs vectors = args;
  vectors.walk = args.walk.coarsened(kWidth);
  map(vectors, Vectors<T>{vectors.walk.count()});
  if (const int64_t left = args.walk.count() % kWidth) {
    const ElementwiseArgs rest = tail<T>(args, left);
    map(rest, Slabs(rest.walk));
  }
}

}  // namespace jaxkern
