// The elementwise skeleton. A thread maps 16 bytes of each array where every run of elements is
// aligned, and otherwise one element. Memory bounds it: a full multiprocessor has 64 KB in flight.
#include "common/elementwise.h"
#include "cuda/launch.cuh"
#include "cuda/vector.cuh"

namespace jaxkern {
namespace {

constexpr int kThreads = 256;
constexpr int kFirstOutput = ElementwiseArgs::kMaxInputs;

// Maps the points of the walk from `first` on. An input with its bit in `splats` is constant along
// a vector.
template <class T, class Functor, int kWidth>
__global__ void __launch_bounds__(kThreads)
    elementwise_kernel(const __grid_constant__ ElementwiseArgs args, int64_t first,
                       unsigned splats) {
  using Elements = Vector<T, kWidth>;
  const int64_t point = first + int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  if (point >= args.walk.count()) return;
  const auto offsets = args.walk[point];

  Elements in[Functor::kInputs] = {}, out[Functor::kOutputs];
#pragma unroll
  for (int k = 0; k < Functor::kInputs; ++k) {
    const T* const from = static_cast<const T*>(args.in[k]) + offsets[k];
    if (Functor::kBroadcasts && splats >> k & 1) {
#pragma unroll
      for (int i = 0; i < kWidth; ++i) in[k][i] = *from;
    } else if (k < 2 || args.in[k]) {
      in[k] = Elements::load(from);
    }
  }
#pragma unroll
  for (int i = 0; i < kWidth; ++i) {
    std::array<Arithmetic<T>, Functor::kInputs> operands;
#pragma unroll
    for (int k = 0; k < Functor::kInputs; ++k) operands[k] = Arithmetic<T>(in[k][i]);
    const auto results = Functor{}(operands);
#pragma unroll
    for (int k = 0; k < Functor::kOutputs; ++k) out[k][i] = T(results[k]);
  }
#pragma unroll
  for (int k = 0; k < Functor::kOutputs; ++k) {
    if (args.out[k]) out[k].store(static_cast<T*>(args.out[k]) + offsets[kFirstOutput + k]);
  }
}

// How many leading points of the walk can be mapped as vectors of `width` elements.
int64_t vectorisable(const ElementwiseArgs& args, int width, unsigned splats) {
  const auto& walk = args.walk;
  if (walk.rank() > 1 && walk.size(0) % width != 0) return 0;
  for (int k = 0; k < kFirstOutput + ElementwiseArgs::kMaxOutputs; ++k) {
    const void* const array = k < kFirstOutput ? args.in[k] : args.out[k - kFirstOutput];
    if (!array || splats >> k & 1) continue;
    if (widest_unit(array) < 16 || walk.stride(0)[k] != 1) return 0;
    for (int axis = 1; axis < walk.rank(); ++axis) {
      if (walk.stride(axis)[k] % width != 0) return 0;
    }
  }
  return walk.count() / width * width;
}

struct Map {
  cudaStream_t stream;
  const ElementwiseArgs& args;

  template <class T, class Functor>
  void operator()() const {
    constexpr int kWidth = Vector<T>::kSize;
    unsigned splats = 0;
    for (int k = 0; Functor::kBroadcasts && k < Functor::kInputs; ++k) {
      splats |= (args.walk.stride(0)[k] == 0) << k;
    }
    const int64_t body = vectorisable(args, kWidth, splats), rest = args.walk.count() - body;
    if (body > 0) {
      ElementwiseArgs vectors = args;
      vectors.walk = args.walk.coarsened(kWidth);
      launch(elementwise_kernel<T, Functor, kWidth>, {ceil_div(body / kWidth, kThreads), kThreads},
             stream, vectors, 0, splats);
    }
    launch(elementwise_kernel<T, Functor, 1>, {ceil_div(rest, kThreads), kThreads}, stream, args,
           body, 0);
  }
};

}  // namespace

void add(Executor stream, const ElementwiseArgs& args) {
  dispatch_add(args.dtype, Map{stream, args});
}

void gated_unit(Executor stream, const ElementwiseArgs& args, Pass pass, Activation activation) {
  dispatch_gated_unit(args.dtype, pass, activation, Map{stream, args});
}

}  // namespace jaxkern
