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
// If there is a Snake, activators apply it to each stage of the signal as it lands. They are the
// first warpgroup's other two warps, and a last warpgroup where the tile leaves registers for one.
#include "ops/conv/sm90/forward_plan.h"
#include "ops/conv/sm90/kernels.h"
#include "ops/conv/sm90/residuals.cuh"
#include "ops/conv/sm90/signal.cuh"
#include "ops/conv/sm90/stage_snake.cuh"
#include "sm90/epilogue.cuh"
#include "sm90/ring.cuh"
#include "sm90/wgmma.cuh"

namespace jaxkern::sm90 {
namespace {

struct Parameters {
  SignalMap x;
  CUtensorMap weights;
  EpilogueMaps results;
  StagedResiduals residuals;
  Schedule schedule;
  Divisor<uint32_t> phase_columns;  // those that the schedule gives to each phase of y
  ForwardPlan plan;
  int inputs;
  bool transposed;
  Epilogue out;  // its rows are lines of y, with a part for each phase
  InputSnake snake;
  int loaded_groups;  // those of a tile that have taps
};

// The rings' stages follow it, and then the stagings.
struct alignas(1024) Header {
  Biases biases[kConsumers];
  RingBarriers<kMostSignalStages> signal;
  RingBarriers<kMostWeightStages> weights;
  cutlass::arch::ClusterBarrier activated[kMostSignalStages];
  LoadBarrier residual[kConsumers * kWarpgroupWarps];
};
static_assert(sizeof(Header) == kHeaderBytes);

template <class Tile>
constexpr int kActivators = count_activators({Tile::kBoxes, Tile::kColumns});

// Only the linear kernel has room for a Snake.
template <class Tile, bool kIsLinear>
constexpr int kBlockThreads = kThreads + kIsLinear * (kActivators<Tile> - 2) * kWarp;

using SignalRing = Ring<char, kMostSignalStages>;
using WeightRing = Ring<char, kMostWeightStages>;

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

template <class T, class Tile>
__device__ __forceinline__ void load_signal(const Parameters& p, SignalRing ring) {
  p.x.prefetch_map();
  for (int index = blockIdx.x; index < p.schedule.count(); index += gridDim.x) {
    const Work work(p, index);
    const Position& tile = work.tile;
    const Corner in_y{p.plan.taps.y_phase(work.turn) * int(p.out.n) + tile.column, tile.row,
                      tile.entry};
    for_each_stage<T>(p, work.turn, [&](const TapGroup& group, int input) {
      LoadBarrier& landed = ring.reserve(ring.stride);
#pragma unroll 1
      for (int box = 0, line = 0; box < p.plan.signal_boxes;
           ++box, line += p.plan.signal_box_lines) {
        p.x.load(landed, &ring.stage() + line * kLineBytes, group.phase,
                 {input, tile.row + group.line + line, tile.entry});
      }
      ring.advance();
    });
    p.residuals.load<T, Tile>(ring, in_y);
  }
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

// A layer with a Snake has no upsampling, so its tiles all have the same stages. One with lengths
// has no stride either. The activators have too few registers for `for_each_stage`.
template <class T, class Tile>
__device__ __forceinline__ void activate_signal(const Parameters& p, SignalRing ring,
                                                Header& header, int activator) {
  const Taps& taps = p.plan.taps;
  const int lines = p.plan.signal_boxes * p.plan.signal_box_lines;
#pragma unroll 1
  for (int index = blockIdx.x; index < p.schedule.count(); index += gridDim.x) {
    int kept = INT32_MAX;
    if (p.out.lengths) {
      const Position tile = p.schedule.at(index);
      kept = int(p.out.length_of(tile.entry)) - tile.row + taps.before;
    }
#pragma unroll 1
    for (int group = 0; group < p.loaded_groups; ++group, kept -= taps.halo() + taps.dilation) {
#pragma unroll 1
      for (int input = 0; input < p.inputs; input += kLineElements<T>, ring.advance()) {
        StageSnake<T> snake(p.snake, input, p.inputs);
        snake.template apply<kActivators<Tile>>(ring.stages + ring.acquire(), lines, kept,
                                                activator);
        cute::tma_store_fence();  // wgmma reads through the same proxy as TMA
        header.activated[ring.index].arrive();
      }
    }
#pragma unroll 1
    for (int stage = 0; stage < p.residuals.count_stages(); ++stage, ring.advance()) {
      ring.acquire();
      header.activated[ring.index].arrive();
    }
  }
}

// For a consumer. With a Snake, every stage passes through the activators, which keeps them in
// step.
__device__ __forceinline__ int acquire_signal(const Parameters& p, const SignalRing& ring,
                                              Header& header) {
  const int offset = ring.acquire();
  if (p.snake.alpha) header.activated[ring.index].wait(ring.phase);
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

// One kernel with both epilogues would spill registers.
template <class T, class Tile, bool kIsLinear>
__global__ void __launch_bounds__(kBlockThreads<Tile, kIsLinear>, 1)
    conv_kernel(const __grid_constant__ Parameters p) {
  extern __shared__ Header header[];
  const ForwardPlan& plan = p.plan;
  char* const stages = reinterpret_cast<char*>(header + 1);
  SignalRing signal{stages, header->signal, plan.signal.stages, plan.signal.stage_bytes};
  WeightRing weights{stages + plan.signal.bytes(), header->weights, plan.weights.stages,
                     plan.weights.stage_bytes};
  const int consumer = consumer_index(), warp = warp_index();
  if (threadIdx.x == 0) {
    for (LoadBarrier& landed : header->residual) landed.init(1);
    for (auto& activated : header->activated) activated.init(kActivators<Tile> * kWarp);
    header->signal.init(kConsumers * kWarpgroupWarps, signal.count);
  }
  if (threadIdx.x == kWarp) header->weights.init(kConsumers * kWarpgroupWarps, weights.count);
  const bool is_consumer = consumer >= 0 && consumer < kConsumers;
  if (is_consumer) header->biases[consumer].clear();
  __syncthreads();

  using Registers = RegisterShares<kConsumers, kIsLinear ? 40 : 24,
                                   kBlockThreads<Tile, kIsLinear> / kWarpgroup - kConsumers>;
  if (!is_consumer) {
    Registers::give_as_producer();
    if (warp >= 2) {
      const int activator = warp - 2 - (consumer > 0) * kConsumers * kWarpgroupWarps;
      if (kIsLinear && p.snake.alpha) activate_signal<T, Tile>(p, signal, *header, activator);
    } else if (cute::elect_one_sync()) {
      warp == 0 ? load_signal<T, Tile>(p, signal) : load_weights<T, Tile>(p, weights);
    }
  } else {
    Registers::take_as_consumer();
    auto* const stagings = reinterpret_cast<Staging*>(weights.stages + plan.weights.bytes());
    TileEpilogue<T, Tile::kColumns, kStagings, Tile::kBoxes, /*kMayBeGated=*/false, kIsLinear>
        epilogue(p.out, p.results, stagings + (warp - kWarpgroupWarps) * plan.stagings,
                 header->biases[consumer], consumer, &header->residual[warp - kWarpgroupWarps]);
    for (int index = blockIdx.x; index < p.schedule.count(); index += gridDim.x) {
      const Work work(p, index);
      epilogue.begin(work.tile, consumer * Tile::kBoxes, plan.taps.y_phase(work.turn));
      float sums[Tile::kBoxes][Tile::kColumns / 2] = {};
      if (!Element<T>::kMayBeMnMajor || p.transposed) {
        multiply_tile<T, Major::K>(p, sums, consumer, work.turn, signal, weights, *header);
      } else if constexpr (Element<T>::kMayBeMnMajor) {
        multiply_tile<T, Major::MN>(p, sums, consumer, work.turn, signal, weights, *header);
      }
      if constexpr (kIsLinear) {
        p.residuals.add<T, Tile>(sums, signal, consumer,
                                 [&] { return acquire_signal(p, signal, *header); });
      }
      epilogue.finish(sums);
    }
    epilogue.drain();
  }
}

template <class T>
Parameters make_parameters(const ConvArgs& args, const ForwardPlan& plan) {
  using Loaded = std::conditional_t<std::is_same_v<T, float>, RoundedToTf32, T>;
  const TileShape tile = kForwardTiles[plan.tile];
  const int phases = plan.taps.y_phases;
  Epilogue out = args.out;
  out.m /= phases;
  out.y.pitch *= phases, out.z[0].pitch *= phases;
  for (Matrix& residual : out.residuals) residual.pitch *= phases;
  const int64_t phase_columns = round_up(args.outputs, tile.columns);
  return {SignalMap::make<Loaded>(args.x, args.batch, args.x_steps, args.window.stride,
                                  plan.signal_box_lines),
          make_tensor_map<Loaded>(args.weights, args.window.taps,
                                  args.transposed ? args.outputs : args.inputs, args.weights.pitch,
                                  plan.weight_box_lines),
          make_epilogue_maps<T>(out, phases),
          StagedResiduals::make<T>(out, phases, tile),
          Schedule({1, out.batch, out.m, phases * phase_columns}, tile.rows(), tile.columns),
          Divisor<uint32_t>(phase_columns),
          plan,
          int(args.inputs),
          args.transposed,
          out,
          args.snake,
          plan.taps.count_groups_in_use()};
}

}  // namespace

void conv1d(Executor stream, const ConvArgs& args) {
  const int multiprocessors = device_attribute(cudaDevAttrMultiProcessorCount);
  const ForwardPlan plan = choose_forward_plan(args, multiprocessors);
  dispatch_float(args.dtype, [&]<class T>() {
    const Parameters parameters = make_parameters<T>(args, plan);
    dispatch_tile<kForwardTiles>(plan.tile, [&]<class Tile>() {
      const bool is_linear = args.out.is_linear();
      const Grid grid{std::min(parameters.schedule.count(), multiprocessors),
                      is_linear ? kBlockThreads<Tile, true> : kBlockThreads<Tile, false>,
                      size_t(plan.shared_bytes())};
      launch(is_linear ? conv_kernel<T, Tile, true> : conv_kernel<T, Tile, false>, grid, stream,
             parameters);
    });
  });
}

}  // namespace jaxkern::sm90
