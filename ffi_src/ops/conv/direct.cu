// The convolutions on ordinary cores, with a thread for each few results and no reuse but the
// caches'. They are right on any GPU and at any alignment, and make no attempt at speed.
#include "jaxkern/cuda/launch.cuh"
#include "ops/conv/direct.h"

namespace jaxkern {
namespace {

constexpr int kThreads = 128;

template <class Direct>
__global__ void direct_kernel(const __grid_constant__ Direct direct) {
  const int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (index < direct.count()) direct(index);
}

template <template <class> class Direct, class Args>
void launch_direct(Executor stream, const Args& args, DType dtype) {
  dispatch_float(dtype, [&]<class T>() {
    const Direct<T> direct{args};
    launch(direct_kernel<Direct<T>>, {ceil_div(direct.count(), kThreads), kThreads}, stream,
           direct);
  });
}

}  // namespace

void conv1d_direct(Executor stream, const ConvArgs& args) {
  launch_direct<DirectConv>(stream, args, args.dtype);
}

void conv1d_direct(Executor stream, const AntiAliasConvArgs& args) {
  launch_direct<DirectAntiAliasConv>(stream, args, args.dtype);
}

void conv1d_direct(Executor stream, const ResidualUnitArgs& args) {
  launch_direct<DirectResidualUnit>(stream, args, args.first.dtype);
}

void conv1d_weight_gradient_direct(Executor stream, const WeightGradientArgs& args) {
  launch_direct<DirectWeightGradient>(stream, args, args.dtype);
}

}  // namespace jaxkern
