// A 1-D convolution of long clips on Hopper's tensor cores, with a fused epilogue.
//
// pipeline.cuh says how work maps to threads. Tensor cores bound wide layers, and memory narrow
// ones.
#include "ops/conv/sm90/pipeline.cuh"
#include "ops/conv/sm90/staged_operands.cuh"

namespace jaxkern::sm90 {
namespace {

struct Parameters : Pipeline {
  PartedMaps results;
  StagedOperands staged;
  Divisor<uint32_t> bias_period;
  Epilogue out;  // its rows are lines of y, with a part for each phase
};

// One kernel with both epilogues would spill registers. And a kernel takes several microseconds
// longer if it runs code beyond its first 64 KB that has left the L2 cache, as it has in a large
// network. So the linear one comes in two forms.
enum class Form {
  kLinear,           // with any Snake
  kLinearActivated,  // with a named input activation, or a slope
  kNonlinear,
};

Form form_of(const ConvArgs& args) {
  if (!args.out.is_linear()) return Form::kNonlinear;
  return args.in.activation || args.slope.activation ? Form::kLinearActivated : Form::kLinear;
}

template <class Tile, Form kForm>
constexpr int kActivators =
    count_activators({Tile::kBoxes, Tile::kColumns}, kForm != Form::kNonlinear);

template <class Tile, Form kForm>
constexpr int kBlockThreads = count_block_threads(kActivators<Tile, kForm>);

template <class T, class Tile, Form kForm>
__device__ __forceinline__ void activate_stages(const Parameters& p, Header& header, int warp) {
  constexpr auto kPrologues = kForm == Form::kLinear            ? Prologues::kSnake
                              : kForm == Form::kLinearActivated ? Prologues::kNamedAndSlopes
                                                                : Prologues::kSnakeAndNamed;
  run_if_activator<T, Tile, kActivators<Tile, kForm>, kPrologues>(p, header, warp);
}

template <class T, class Tile, bool kHasActivators>
__device__ __forceinline__ void load_signal_and_operands(const Parameters& p, Header& header) {
  const auto load_operands = [&](const Work& work, SignalRing& ring, auto reserve) {
    const Position& tile = work.tile;
    p.staged.load<T, Tile>(
        ring, p.plan.taps.y_phase(work.turn), {tile.column, tile.row, tile.entry},
        [&](bool is_primal, unsigned bytes) -> LoadBarrier& {
          return reserve(bytes, {is_primal ? StageNote::kPrimal : StageNote::kOther});
        });
  };
  load_signal<T, kHasActivators>(p, signal_ring(p, header), header, load_operands);
}

template <class T, class Tile, Form kForm>
__global__ void __launch_bounds__(kBlockThreads<Tile, kForm>, 1)
    conv_kernel(const __grid_constant__ Parameters p) {
  extern __shared__ Header header[];
  constexpr bool kIsLinear = kForm != Form::kNonlinear,
                 kHasActivators = kActivators<Tile, kForm> > 0;
  const ForwardPlan& plan = p.plan;
  SignalRing signal = signal_ring(p, *header);
  WeightRing weights = weight_ring(p, *header);
  const int consumer = consumer_index(), warp = warp_index();
  init_barriers<kActivators<Tile, kForm>>(p, *header);
  const bool is_consumer = consumer >= 0 && consumer < kConsumers;
  if (is_consumer) header->biases[consumer].clear();
  __syncthreads();

  using Registers = RegisterShares<kConsumers, kHasActivators ? 40 : 24,
                                   kBlockThreads<Tile, kForm> / kWarpgroup - kConsumers>;
  if (!is_consumer) {
    Registers::give_as_producer();
    if (warp >= kLoaders) {
      if constexpr (kForm == Form::kLinear) activate_stages<T, Tile, kForm>(p, *header, warp);
    } else if (cute::elect_one_sync()) {
      warp == 0 ? load_signal_and_operands<T, Tile, kHasActivators>(p, *header)
                : load_weights<T, Tile>(p, weights, [](WeightRing&) {});
    }
  } else {
    Registers::take_as_consumer();
    auto* const stagings = reinterpret_cast<Staging*>(weights.stages + plan.weights.bytes());
    TileEpilogue<T, Tile::kColumns, kStagings, Tile::kBoxes, /*kMayBeGated=*/false, kIsLinear,
                 /*kMayRescale=*/kHasActivators>
        epilogue(p.out, p.results, stagings + (warp - kWarpgroupWarps) * plan.stagings,
                 header->biases[consumer], consumer, &header->residual[warp - kWarpgroupWarps]);
    for (int index = blockIdx.x; index < p.schedule.count(); index += gridDim.x) {
      const Work work(p, index);
      epilogue.begin(work.tile, consumer * Tile::kBoxes, plan.taps.y_phase(work.turn),
                     [&](int column) { return int(p.bias_period.divide(column).remainder); });
      float sums[Tile::kBoxes][Tile::kColumns / 2] = {};
      if (!Element<T>::kMayBeMnMajor || p.transposed) {
        multiply_tile<T, Major::K>(p, sums, consumer, work.turn, signal, weights, *header, [] {});
      } else if constexpr (Element<T>::kMayBeMnMajor) {
        multiply_tile<T, Major::MN>(p, sums, consumer, work.turn, signal, weights, *header, [] {});
      }
      if constexpr (kIsLinear) {
        p.staged.apply<T, Tile, /*kMayHaveSlope=*/kForm == Form::kLinearActivated>(
            sums, signal, consumer, [&] { return acquire_signal(p, signal, *header); });
      }
      epilogue.finish(sums);
    }
    epilogue.drain();
  }
  // Most of these activators' code is for other activations, so it comes last. They ask afresh
  // which warp they are, or the compiler would move it into the branch above.
  if constexpr (kHasActivators && kForm != Form::kLinear) {
    activate_stages<T, Tile, kForm>(p, *header, fresh_warp_index());
  }
}

template <class T>
Parameters make_parameters(const ConvArgs& args, const ForwardPlan& plan) {
  const TileShape tile = kForwardTiles[plan.tile];
  const int phases = plan.taps.y_phases;
  Epilogue out = args.out;
  out.m = ceil_div(args.y_steps, phases);
  const int64_t row_steps = std::min<int64_t>(phases, args.y_steps);
  out.y.pitch *= row_steps, out.z[0].pitch *= row_steps;
  for (Matrix& residual : out.residuals) residual.pitch *= row_steps;
  return {Pipeline::make<T>(args, plan),
          PartedMaps::make<T>(out, phases, args.y_steps - (out.m - 1) * phases),
          StagedOperands::make<T>(args, tile),
          Divisor<uint32_t>(out.bias_period ? out.bias_period : args.outputs), out};
}

}  // namespace

void launch_plan(Executor stream, const ConvArgs& args, const ForwardPlan& plan) {
  const int multiprocessors = device_attribute(cudaDevAttrMultiProcessorCount);
  dispatch_float(args.dtype, [&]<class T>() {
    const Parameters parameters = make_parameters<T>(args, plan);
    dispatch_tile<kForwardTiles>(plan.tile, [&]<class Tile>() {
      const auto run = [&]<Form kForm>() {
        const Grid grid{std::min(parameters.schedule.count(), multiprocessors),
                        kBlockThreads<Tile, kForm>, size_t(plan.shared_bytes())};
        launch(conv_kernel<T, Tile, kForm>, grid, stream, parameters);
      };
      switch (form_of(args)) {
        case Form::kLinear: return run.template operator()<Form::kLinear>();
        case Form::kLinearActivated: return run.template operator()<Form::kLinearActivated>();
        case Form::kNonlinear: return run.template operator()<Form::kNonlinear>();
      }
    });
  });
}

}  // namespace jaxkern::sm90
