// A 1-D convolution on Hopper's tensor cores, with a fused epilogue.
//
// It is a product for each tap, all summed into one tile of steps by outputs. The signal is loaded
// once for each line of inputs, with its halo. Every tap of a group reads those same lines from a
// later start, since a wgmma descriptor may begin at any line. So only the weights stream for each
// tap, and dilation is free.
//
// One block stays on each multiprocessor and takes tiles in turn. In its first warpgroup, one
// thread loads the signal and another the weights, so that neither ring holds the other back. Two
// consumers share the tile's rows. Tensor cores bound wide layers, and memory narrow ones.
//
// Activators apply any prologue to each stage of the signal as it lands, and turn a primal into its
// slopes. They are the first warpgroup's other two warps, and a last warpgroup where the tile
// leaves registers for one.
#include "ops/conv/sm90/activators.cuh"
#include "ops/conv/sm90/forward_plan.h"
#include "ops/conv/sm90/kernels.h"
#include "ops/conv/sm90/signal.cuh"
#include "ops/conv/sm90/stage_snake.cuh"
#include "ops/conv/sm90/staged_operands.cuh"
#include "sm90/epilogue.cuh"
#include "sm90/ring.cuh"
#include "sm90/wgmma.cuh"

namespace jaxkern::sm90 {
namespace {

constexpr int kLoaders = 2;              // warps: one for the signal, and one for the weights
constexpr int kNowhere = INT32_MIN / 2;  // a channel from which TMA loads zeros, in any phase

struct Parameters {
  SignalMap x;
  CUtensorMap weights;
  PartedMaps results;
  StagedOperands staged;
  Schedule schedule;
  Divisor<uint32_t> phase_columns;  // those that the schedule gives to each phase of y
  ForwardPlan plan;
  int inputs;  // of a group of channels
  Divisor<uint32_t> group_outputs, bias_period;
  bool transposed;
  Epilogue out;  // its rows are lines of y, with a part for each phase
  Prologue in;
  Activation activation;  // that of the prologue, or of the slope
  bool has_slope;
  bool uses_activators;  // Every stage then passes through them, which keeps them in step.
};

// What the loader tells the activators about a stage. They have too few registers to work it out.
struct StageNote {
  enum Content { kSignal, kPrimal, kOther, kEnd } content;
  int kept = INT32_MAX;  // the lines of the signal that lie within the clip's length
};

// The rings' stages follow it, and then the stagings.
struct alignas(1024) Header {
  Biases biases[kConsumers];
  RingBarriers<kMostSignalStages> signal;
  RingBarriers<kMostWeightStages> weights;
  cutlass::arch::ClusterBarrier activated[kMostSignalStages];
  StageNote notes[kMostSignalStages];
  LoadBarrier residual[kConsumers * kWarpgroupWarps];
};
static_assert(sizeof(Header) == kHeaderBytes);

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
constexpr int kBlockThreads = kThreads + std::max(kActivators<Tile, kForm> - 2, 0) * kWarp;

using SignalRing = Ring<char, kMostSignalStages>;
using WeightRing = Ring<char, kMostWeightStages>;

__device__ __forceinline__ SignalRing signal_ring(const Parameters& p, Header& header) {
  return {reinterpret_cast<char*>(&header + 1), header.signal, p.plan.signal.stages,
          p.plan.signal.stage_bytes};
}

struct Work {
  Position tile;
  int turn;  // which phase of y

  __device__ __forceinline__ Work(const Parameters& p, int index) : tile(p.schedule.at(index)) {
    const auto [quotient, remainder] = p.phase_columns.divide(tile.column);
    turn = quotient, tile.column = remainder;
  }
};

// Calls `f(group, input)` for each stage of the signal in one tile. A phase of y that no tap
// reaches gets one product of zeros, from outside both operands.
template <class T, class F>
__device__ __forceinline__ void for_each_stage(const Parameters& p, int turn, F f) {
  int index = 0;
#pragma unroll 1
  do {
    TapGroup group = p.plan.taps.group(turn, index);
    if (group.count == 0 && index > 0) continue;
    int input = group.count ? 0 : p.inputs;
    group.count = max(group.count, 1);
#pragma unroll 1
    do f(group, input);
    while ((input += kLineElements<T>) < p.inputs);
  } while (++index < p.plan.taps.groups);
}

// Of one phase of a clip, from that line on.
__device__ __forceinline__ int count_kept_lines(const Parameters& p, int entry, int phase,
                                                int line) {
  if (!p.in.lengths) return INT32_MAX;
  const unsigned steps = max(p.in.lengths[entry], phase) - phase, phases = p.plan.taps.x_phases;
  return clamp(int64_t{(steps + phases - 1) / phases} - line, 0, INT32_MAX);
}

template <class T, class Tile, bool kHasActivators>
__device__ __forceinline__ void load_signal(const Parameters& p, SignalRing ring, Header& header) {
  const auto reserve = [&](unsigned bytes, StageNote note) -> LoadBarrier& {
    LoadBarrier& landed = ring.reserve();
    if (kHasActivators) header.notes[ring.index] = note;
    landed.arrive_and_expect_tx(bytes);
    return landed;
  };
  p.x.prefetch_map();
  for (int index = blockIdx.x; index < p.schedule.count(); index += gridDim.x) {
    const Work work(p, index);
    const Position& tile = work.tile;
    const int first_input = p.group_outputs.divide(tile.column).quotient * p.inputs;
    for_each_stage<T>(p, work.turn, [&](const TapGroup& group, int input) {
      const int first = tile.row + group.line;
      LoadBarrier& landed = reserve(
          ring.stride, {input < p.inputs && !p.has_slope ? StageNote::kSignal : StageNote::kOther,
                        kHasActivators ? count_kept_lines(p, tile.entry, group.phase, first) : 0});
#pragma unroll 1
      for (int box = 0, line = 0; box < p.plan.signal_boxes;
           ++box, line += p.plan.signal_box_lines) {
        p.x.load(landed, &ring.stage() + line * kLineBytes, group.phase,
                 {input < p.inputs ? first_input + input : kNowhere, first + line, tile.entry});
      }
      ring.advance();
    });
    p.staged.load<T, Tile>(
        ring, p.plan.taps.y_phase(work.turn), {tile.column, tile.row, tile.entry},
        [&](bool is_primal, unsigned bytes) -> LoadBarrier& {
          return reserve(bytes, {is_primal ? StageNote::kPrimal : StageNote::kOther});
        });
  }
  if (kHasActivators && p.uses_activators) reserve(0, {StageNote::kEnd});
}

template <class T, class Tile>
__device__ __forceinline__ void load_weights(const Parameters& p, WeightRing ring) {
  cute::prefetch_tma_descriptor(&p.weights);
  for (int index = blockIdx.x; index < p.schedule.count(); index += gridDim.x) {
    const Work work(p, index);
    for_each_stage<T>(p, work.turn, [&](const TapGroup& group, int input) {
#pragma unroll 1
      for (int i = 0; i < group.count; ++i, ring.advance()) {
        LoadBarrier& landed = ring.reserve(ring.stride);
        const int tap = p.plan.taps.stored(group, i), output = work.tile.column;
        if (p.transposed) {
          tma_load(p.weights, landed, &ring.stage(), {input, output, tap});
          continue;
        }
#pragma unroll
        for (int box = 0; box * kBox < Tile::kColumns; ++box) {
          tma_load(p.weights, landed, &ring.stage() + box * p.plan.weight_box_lines * kLineBytes,
                   {output + box * kBox, input, tap});
        }
      }
    });
    if (p.plan.resident) return;
  }
}

// `prepare(input)` returns the functor `f(stage, note)` for the stages up to the next of the
// signal, which starts at that input. It is called before they land, so that its own loads cost no
// time.
template <class T, class Prepare>
__device__ __forceinline__ void rewrite_stages(const Parameters& p, Header& header,
                                               Prepare prepare) {
  SignalRing ring = signal_ring(p, header);
#pragma unroll 1
  for (int input = 0;; input = input + kLineElements<T> < p.inputs ? input + kLineElements<T> : 0) {
    const auto f = prepare(input);
    StageNote note;
#pragma unroll 1
    do {
      char* const stage = ring.stages + ring.acquire();
      note = header.notes[ring.index];
      if (note.content == StageNote::kEnd) return;
      if (note.content != StageNote::kOther) f(stage, note);
      hand_to_consumers(header.activated[ring.index]);
      ring.advance();
    } while (note.content != StageNote::kSignal);
  }
}

template <class T, class Tile, Form kForm>
__device__ __forceinline__ void run_if_activator(const Parameters& p, Header& header, int warp) {
  constexpr int kWarps = kActivators<Tile, kForm>, kConsumerWarps = kConsumers * kWarpgroupWarps;
  const bool is_last_warpgroup = warp >= kWarpgroupWarps + kConsumerWarps;
  if (!p.uses_activators || !(is_last_warpgroup || (kLoaders <= warp && warp < kWarpgroupWarps)))
    return;
  warp -= kLoaders + is_last_warpgroup * kConsumerWarps;
  const int lines = p.plan.signal_boxes * p.plan.signal_box_lines;
  if (kForm != Form::kLinearActivated && p.in.snake.alpha) {
    return rewrite_stages<T>(p, header, [&](int input) {
      return [&, snake = StageSnake<T>(p.in.snake, input, p.inputs)](char* stage, StageNote note) {
        snake.template apply<kWarps>(stage, lines, note.kept, warp);
      };
    });
  }
  rewrite_stages<T>(p, header, [&](int) {
    return [&](char* stage, StageNote note) {
      const Activator<T, kWarps> activator{warp};
      const bool is_primal = kForm == Form::kLinearActivated && note.content == StageNote::kPrimal;
      if (kForm != Form::kLinear) {
        activator.rewrite(stage, is_primal ? Tile::kRows : lines, p.activation, is_primal);
      }
      activator.clear(stage, lines, note.kept);
    };
  });
}

// For a consumer.
__device__ __forceinline__ int acquire_signal(const Parameters& p, const SignalRing& ring,
                                              Header& header) {
  const int offset = ring.acquire();
  if (p.uses_activators) header.activated[ring.index].wait(ring.phase);
  return offset;
}

// Calls `f.template operator()<slices>()` with as many of a line's slices as hold `depth` inputs.
template <class F>
__device__ __forceinline__ void dispatch_slices(int depth, int slice, F f) {
  if (depth > 3 * slice) return f.template operator()<4>();
  if (depth > 2 * slice) return f.template operator()<3>();
  f.template operator()<2>();
}

// A consumer's part of one tile. One tap's products stay in flight while the next start.
template <class T, Major kWeights, int kBoxes, int kCount>
__device__ __forceinline__ void multiply_tile(const Parameters& p, float (&sums)[kBoxes][kCount],
                                              int consumer, int turn, SignalRing& signal,
                                              WeightRing& weights, Header& header) {
  constexpr int kSlice = kSliceBytes / sizeof(T);
  const Descriptor<Major::K> first_line(signal.stages + consumer * kBoxes * kBoxBytes);
  const Descriptor<kWeights> first_weights(weights.stages, p.plan.weight_box_lines * kLineBytes);
  bool started = false;
  fence(sums);
  for_each_stage<T>(p, turn, [&](const TapGroup& group, int input) {
    // The last line of inputs may be short. A branch for each tap would serialise the wgmmas.
    dispatch_slices(p.inputs - input, kSlice, [&]<int kSlices>() {
      auto a = first_line + acquire_signal(p, signal, header);
      int tap = 0;
#pragma unroll 1
      do {
        const auto b = first_weights + weights.acquire();
        cute::warpgroup_arrive();
#pragma unroll
        for (int box = 0; box < kBoxes; ++box) {
          wgmma<T, kSlices>(sums[box], a + box * kBoxBytes, b, /*keep=*/true);
        }
        cute::warpgroup_commit_batch();
        cute::warpgroup_wait<1>();
        if (started && !p.plan.resident) weights.release_previous();
        if (started && tap == 0) signal.release_previous();
        started = true;
        weights.advance();
        a = a + p.plan.taps.dilation * kLineBytes;
      } while (++tap < group.count);
    });
    signal.advance();
  });
  cute::warpgroup_wait<0>();
  fence(sums);
  signal.release_previous();
  p.plan.resident ? void(weights.phase = 0) : weights.release_previous();
}

template <class T, class Tile, Form kForm>
__global__ void __launch_bounds__(kBlockThreads<Tile, kForm>, 1)
    conv_kernel(const __grid_constant__ Parameters p) {
  extern __shared__ Header header[];
  constexpr bool kIsLinear = kForm != Form::kNonlinear,
                 kHasActivators = kActivators<Tile, kForm> > 0;
  const ForwardPlan& plan = p.plan;
  SignalRing signal = signal_ring(p, *header);
  WeightRing weights{signal.stages + plan.signal.bytes(), header->weights, plan.weights.stages,
                     plan.weights.stage_bytes};
  const int consumer = consumer_index(), warp = warp_index();
  if (threadIdx.x == 0) {
    for (LoadBarrier& landed : header->residual) landed.init(1);
    constexpr int kActivatorThreads = std::max(kActivators<Tile, kForm>, 1) * kWarp;
    for (auto& activated : header->activated) activated.init(kActivatorThreads);
    header->signal.init(kConsumers * kWarpgroupWarps, signal.count);
  }
  if (threadIdx.x == kWarp) header->weights.init(kConsumers * kWarpgroupWarps, weights.count);
  const bool is_consumer = consumer >= 0 && consumer < kConsumers;
  if (is_consumer) header->biases[consumer].clear();
  __syncthreads();

  using Registers = RegisterShares<kConsumers, kHasActivators ? 40 : 24,
                                   kBlockThreads<Tile, kForm> / kWarpgroup - kConsumers>;
  if (!is_consumer) {
    Registers::give_as_producer();
    if (warp >= kLoaders) {
      if constexpr (kForm == Form::kLinear) run_if_activator<T, Tile, kForm>(p, *header, warp);
    } else if (cute::elect_one_sync()) {
      warp == 0 ? load_signal<T, Tile, kHasActivators>(p, signal, *header)
                : load_weights<T, Tile>(p, weights);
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
        multiply_tile<T, Major::K>(p, sums, consumer, work.turn, signal, weights, *header);
      } else if constexpr (Element<T>::kMayBeMnMajor) {
        multiply_tile<T, Major::MN>(p, sums, consumer, work.turn, signal, weights, *header);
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
    run_if_activator<T, Tile, kForm>(p, *header, fresh_warp_index());
  }
}

template <class T>
Parameters make_parameters(const ConvArgs& args, const ForwardPlan& plan) {
  using Loaded = std::conditional_t<std::is_same_v<T, float>, RoundedToTf32, T>;
  const TileShape tile = kForwardTiles[plan.tile];
  const int phases = plan.taps.y_phases;
  Epilogue out = args.out;
  out.m = ceil_div(args.y_steps, phases);
  const int64_t row_steps = std::min<int64_t>(phases, args.y_steps);
  out.y.pitch *= row_steps, out.z[0].pitch *= row_steps;
  for (Matrix& residual : out.residuals) residual.pitch *= row_steps;
  const int64_t phase_columns = round_up(args.outputs, tile.columns);
  return {SignalMap::make<Loaded>(args.x, args.batch, args.x_steps, args.window.stride,
                                  plan.signal_box_lines),
          make_tensor_map<Loaded>(args.weights, args.window.taps,
                                  args.transposed ? args.outputs : args.group_inputs(),
                                  args.weights.pitch, plan.weight_box_lines),
          PartedMaps::make<T>(out, phases, args.y_steps - (out.m - 1) * phases),
          StagedOperands::make<T>(args, tile),
          Schedule({1, out.batch, out.m, phases * phase_columns}, tile.rows(), tile.columns),
          Divisor<uint32_t>(phase_columns),
          plan,
          int(args.group_inputs()),
          Divisor<uint32_t>(args.group_outputs()),
          Divisor<uint32_t>(out.bias_period ? out.bias_period : args.outputs),
          args.transposed,
          out,
          args.in,
          args.slope.activation ? args.slope.activation : args.in.activation,
          bool(args.slope.activation),
          args.in.exists() || args.slope.activation};
}

}  // namespace

void conv1d(Executor stream, const ConvArgs& args) {
  const int multiprocessors = device_attribute(cudaDevAttrMultiProcessorCount);
  const ForwardPlan plan = choose_forward_plan(args, multiprocessors);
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
