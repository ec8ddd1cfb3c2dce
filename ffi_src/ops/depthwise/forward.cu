// A depthwise convolution with its whole fused layer, on ordinary cores.
//
// A block takes one tile, as plan.h describes it. It copies the rows of x to shared memory, and
// activates them there. Its warps then filter runs of rows, and finish them 16 bytes at a time.
// Memory bounds it up to about 16 taps in 16 bits, and twice that in float32. Past that, the
// multiply-adds do.
#include "ops/depthwise/filter.cuh"

namespace jaxkern::depthwise {
namespace {

template <class T>
__device__ __forceinline__ void finish_run(const Epilogue& out, const Column<T>& y,
                                           const Run<Row<T, float>>& run) {
  dispatch_activation(out.nonlinearity.activation, [&](auto f) {
    run.for_each(
        [&](int, auto& staged) { map_chunk(staged, [&](int, float z) { return f(z).value; }); });
  });
#pragma unroll 1
  for (int index = 0; index < out.residual_count; ++index) {
    run.template for_each<kRun>([&](int row, auto& staged) {
      const Chunk<T> residual = unpack<T>(y.load(out.residuals[index], row));
      map_chunk(staged, [&](int i, float sum) { return sum + residual[i]; });
    });
  }
  if (out.scale != 1) {
    run.for_each([&](int, auto& staged) {
      map_chunk(staged, [&](int, float sum) { return sum * out.scale; });
    });
  }
  run.template for_each<kRun>(
      [&](int row, auto& staged) { y.store(out.y, row, pack<T>(read_chunk(staged))); });
}

template <class T, class AnyPlan>
__global__ void __launch_bounds__(kThreads, forward_blocks(kIsPlain<AnyPlan>))
    depthwise_kernel(const __grid_constant__ DepthwiseArgs args,
                     const __grid_constant__ AnyPlan plan) {
  const auto [item, slice] = plan.slices.divide(blockIdx.x);
  const Tile<T> tile(args, plan, slice, item);
  const Shared<T, float> shared(plan);
  tile.x.copy(shared.x, args.x, plan.x.rows);
#pragma unroll 1
  for (int index = 0; index < args.out.residual_count; ++index)
    tile.y.prefetch(args.out.residuals[index], plan.rows(plan.owned, plan.upsamples));
  shared.load_dropped_taps(args, plan, tile, plan.owned);
  shared.load_parameters(args, plan, slice);
  wait_for_tile();
  shared.activate_x(args.in, plan, tile.x);

  const Filtering<T> job{shared.x, plan.owned, plan.upsamples,
                         read_word(shared.parameters[kBiasRow]), 1};
  filter(plan, shared, job, [&](const auto& run) { finish_run(args.out, tile.y, run); });
}

}  // namespace
}  // namespace jaxkern::depthwise

void jaxkern::depthwise_conv1d(Executor stream, const DepthwiseArgs& given) {
  using namespace depthwise;
  DepthwiseArgs args = given;
  if (args.batch * args.y_steps * args.outputs == 0) return;
  Plan plan = plan_forward(args, device_attribute(cudaDevAttrMultiProcessorCount));
  plan.all_dropped_taps = find_dropped_taps(stream, args);
  const Grid grid{int64_t{plan.items} * plan.slices.value(), kThreads, size_t(plan.shared_bytes)};
  dispatch_float(args.dtype, [&]<class T>() {
    dispatch_plan(plan, [&]<class AnyPlan>(const AnyPlan& known) {
      launch(depthwise_kernel<T, AnyPlan>, grid, stream, args, known);
    });
  });
}
