// All the gradients of a depthwise layer, in one pass over x and y's cotangent.
//
// A block stays on one slice of the channels, and takes every so many of its tiles. For each, it
// copies both signals to shared memory. If the layer has an activation, it filters x again, and
// multiplies the cotangent by the slope there. It then filters the cotangent back to x, and
// correlates the two for the weights. Memory bounds it up to about 8 taps, and then the
// multiply-adds.
#include "ops/depthwise/short_filter.cuh"

namespace jaxkern::depthwise {
namespace {

// Turns y's cotangent into that of the activation's argument.
template <class T>
__device__ __forceinline__ void apply_slope(const DepthwiseArgs& args, const auto& plan,
                                            const Shared<T, T>& shared, const Tile<T>& tile) {
  const Filtering<T> job{shared.x, plan.recomputed, plan.upsamples,
                         read_word(shared.parameters[kBiasRow]), 1};
  filter(plan, shared, job, [&](const auto& run) {
    dispatch_activation(args.out.nonlinearity.activation, [&](auto f) {
      run.for_each([&](int row, const Row<T>& staged) {
        const Chunk<T> z = read_chunk(staged);
        if (tile.y.keeps(row))
          map_chunk(shared.y[row], [&](int i, float g) { return g * f(z[i]).slope; });
      });
    });
  });
}

// Shared memory has x only after its activation, so for that one's slope it comes from the cache.
template <class T, bool kHasSnake>
__device__ __forceinline__ void pull_back(const DepthwiseCotangentArgs& args, const auto& plan,
                                          const Shared<T, T>& shared, const Tile<T>& tile,
                                          WarpSums<T>& sums) {
  const Filtering<T> job{
      shared.y, plan.owned_of(!plan.upsamples), !plan.upsamples, {}, args.out.scale};
  Chunk<T> of_alpha{}, of_beta{};
  filter(plan, shared, job, [&](const auto& run) {
    // `f(i, x, g)` is x's cotangent, given that of its activation.
    const auto through = [&](auto f) {
      run.for_each([&](int row, Row<T>& staged) {
        const Chunk<T> x = unpack<T>(tile.x.load(args.x, row));
        if (tile.x.keeps(row)) map_chunk(staged, [&](int i, float g) { return f(i, x[i], g); });
      });
    };
    if constexpr (kHasSnake) {
      const Chunk<T> alpha = read_chunk(shared.parameters[kAlphaRow]),
                     inverse = read_chunk(shared.parameters[kBetaRow]);
      through([&](int i, float x, float g) {
        SnakeActivation<Pass::kCotangent, T, float> snake{{alpha[i], inverse[i]},
                                                          {of_alpha[i], of_beta[i]}};
        const float result = snake(x, g);
        of_alpha[i] = snake.sums.alpha, of_beta[i] = snake.sums.beta;
        return result;
      });
    } else {
      dispatch_activation(args.in.activation, [&](auto f) {
        through([&](int, float x, float g) { return g * f(x).slope; });
      });
    }
    if (!args.x_cotangent.data) return;
    run.template for_each<kRun>(
        [&](int row, Row<T>& staged) { tile.x.store(args.x_cotangent, row, chunk_of(staged)); });
  });
  if (kHasSnake) sums.add_chunk(kAlphaRow, of_alpha), sums.add_chunk(kBetaRow, of_beta);
}

template <class T, bool kHasSnake>
__device__ __forceinline__ void make_three_passes(const DepthwiseCotangentArgs& args,
                                                  const auto& plan, const Shared<T, T>& shared,
                                                  const Tile<T>& tile, WarpSums<T>& sums) {
  if (args.out.nonlinearity.activation) {
    apply_slope(args, plan, shared, tile);
    __syncthreads();
  }
  if (args.x_cotangent.data || kHasSnake) pull_back<T, kHasSnake>(args, plan, shared, tile, sums);
  if (args.of_weights.data) sums.add_weights(plan, shared);
  if (args.of_rows[kBiasRow].data)
    sums.add_bias(shared.y, plan.rows(plan.owned_of(plan.upsamples), plan.upsamples));
}

enum class Form { kUsual, kSnake, kShort };

// Before Hopper, shared memory holds at most two tall tiles, so a block may take more registers.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 900
template <class AnyPlan, Form kForm>
constexpr int kBlocks = 2;
#else
template <class AnyPlan, Form kForm>
constexpr int kBlocks = backward_blocks(kIsPlain<AnyPlan>, kForm == Form::kSnake);
#endif

template <class T, Form kForm, class AnyPlan>
__global__ void __launch_bounds__(kThreads, kBlocks<AnyPlan, kForm>)
    depthwise_cotangent_kernel(const __grid_constant__ DepthwiseCotangentArgs args,
                               const __grid_constant__ AnyPlan plan, float* parts) {
  const auto [split, slice] = plan.slices.divide(blockIdx.x);
  const Shared<T, T> shared(plan);
  WarpSums<T> sums;
#pragma unroll 1
  for (int item = split; item < plan.items; item += plan.splits) {
    const Tile<T> tile(args, plan, slice, item);
    tile.x.copy(shared.x, args.x, plan.x.rows);
    tile.y.copy(shared.y, args.out.y, plan.y.rows);
    shared.load_dropped_taps(args, plan, tile, plan.y.rows);
    if (item == split) shared.load_parameters(args, plan, slice);
    wait_for_tile();
    if constexpr (kForm == Form::kShort) {
      dispatch_activation(args.out.nonlinearity.activation,
                          [&](auto f) { sweep_rows(args, plan, shared, tile, sums, f); });
    } else {
      shared.activate_x(args.in, plan, tile.x);
      make_three_passes<T, kForm == Form::kSnake>(args, plan, shared, tile, sums);
    }
    __syncthreads();
  }
  if (!parts) return;
  sums.store(parts + split * (plan.taps + kRowsAfterTaps) * args.inputs, args, plan, slice,
             shared.weights);
}

template <class T, class AnyPlan>
auto* choose_kernel(const DepthwiseArgs& args, const AnyPlan& plan) {
  if constexpr (kIsPlain<AnyPlan>) {
    if (plan.is_short) return depthwise_cotangent_kernel<T, Form::kShort, AnyPlan>;
  }
  return args.in.snake.alpha ? depthwise_cotangent_kernel<T, Form::kSnake, AnyPlan>
                             : depthwise_cotangent_kernel<T, Form::kUsual, AnyPlan>;
}

}  // namespace
}  // namespace jaxkern::depthwise

void jaxkern::depthwise_conv1d_cotangent(Executor stream, const DepthwiseCotangentArgs& given) {
  using namespace depthwise;
  DepthwiseCotangentArgs args = given;
  if (args.inputs == 0) return;
  const TapMask* const dropped_taps = find_dropped_taps(stream, args);
  Plan plan = plan_backward(args, device_attribute(cudaDevAttrMultiProcessorCount));
  plan.all_dropped_taps = dropped_taps;
  const int64_t sums = args.has_sums() * (plan.taps + kRowsAfterTaps) * args.inputs;
  float* const parts = sums ? args.workspace.take<float>(plan.splits * sums) : nullptr;
  const Grid grid{int64_t{plan.splits} * plan.slices.value(), kThreads, size_t(plan.shared_bytes)};
  dispatch_float(args.dtype, [&]<class T>() {
    dispatch_plan(plan, [&](const auto& known) {
      launch(choose_kernel<T>(args, known), grid, stream, args, known, parts);
    });
    launch(add_blocks_kernel<T>, {ceil_div(sums, kWarp), kWarp * kAdders}, stream, args, parts,
           plan.splits);
  });
}
