// The main loop of a convolution on long clips, and all that feeds it.
//
// It is a product for each tap, all summed into one tile of steps by outputs. The signal is loaded
// once for each line of inputs, with its halo. Every tap of a group reads those same lines from a
// later start, since a wgmma descriptor may begin at any line. So only the weights stream for each
// tap, and dilation is free.
//
// One block stays on each multiprocessor and takes tiles in turn. In its first warpgroup, one
// thread loads the signal and another the weights, so that neither ring holds the other back. Two
// consumers share the tile's rows.
//
// Activators apply any prologue to each stage of the signal as it lands, and turn a primal into its
// slopes. They are the first warpgroup's other two warps, and a last warpgroup where the tile
// leaves registers for one.
#pragma once

#include "ops/conv/sm90/activators.cuh"
#include "ops/conv/sm90/forward_plan.h"
#include "ops/conv/sm90/signal.cuh"
#include "ops/conv/sm90/stage_snake.cuh"
#include "ops/conv/sm90/weights.cuh"
#include "sm90/epilogue.cuh"
#include "sm90/ring.cuh"
#include "sm90/wgmma.cuh"

namespace jaxkern::sm90 {

inline constexpr int kNowhere =
    INT32_MIN / 2;  // a channel from which TMA loads zeros, in any phase

struct Pipeline {
  SignalMap x;
  CUtensorMap weights;
  Schedule schedule;
  Divisor<uint32_t> phase_columns;  // those that the schedule gives to each phase of y
  ForwardPlan plan;
  int inputs;  // of a group of channels
  Divisor<uint32_t> group_outputs;
  bool transposed;
  Prologue in;
  Activation activation;  // that of the prologue, or of the slope
  bool has_slope;
  bool uses_activators;  // Every stage then passes through them, which keeps them in step.

  template <class T>
  static Pipeline make(const ConvArgs& args, const ForwardPlan& plan) {
    const int phases = plan.taps.y_phases;
    const int64_t phase_columns = round_up(args.outputs, plan.columns);
    return {SignalMap::make<Loaded<T>>(args.x, args.batch, args.x_steps, args.window.stride,
                                       plan.signal_box_lines),
            make_weights_map<T>(args, plan.weight_box_lines),
            Schedule({1, args.batch, ceil_div(args.y_steps, phases), phases * phase_columns},
                     plan.rows, plan.columns),
            Divisor<uint32_t>(phase_columns),
            plan,
            int(args.group_inputs()),
            Divisor<uint32_t>(args.group_outputs()),
            args.transposed,
            args.in,
            args.slope.activation ? args.slope.activation : args.in.activation,
            bool(args.slope.activation),
            args.in.exists() || args.slope.activation};
  }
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

// What a kernel's activators must be able to do. Unused code costs time, as forward.cu explains.
enum class Prologues { kSnake, kNamedAndSlopes, kSnakeAndNamed };

using SignalRing = Ring<char, kMostSignalStages>;
using WeightRing = Ring<char, kMostWeightStages>;

__device__ __forceinline__ SignalRing signal_ring(const Pipeline& p, Header& header) {
  return {reinterpret_cast<char*>(&header + 1), header.signal, p.plan.signal.stages,
          p.plan.signal.stage_bytes};
}

__device__ __forceinline__ WeightRing weight_ring(const Pipeline& p, Header& header) {
  return {signal_ring(p, header).stages + p.plan.signal.bytes(), header.weights,
          p.plan.weights.stages, p.plan.weights.stage_bytes};
}

// Every thread calls this, and then waits for the block. So many consumers read each stage.
template <int kActivators, int kReading = kConsumers>
__device__ __forceinline__ void init_barriers(const Pipeline& p, Header& header) {
  constexpr int kReaders = kReading * kWarpgroupWarps;
  if (threadIdx.x == 0) {
    for (LoadBarrier& landed : header.residual) landed.init(1);
    for (auto& activated : header.activated) activated.init(std::max(kActivators, 1) * kWarp);
    header.signal.init(kReaders, p.plan.signal.stages);
  }
  if (threadIdx.x == kWarp) header.weights.init(kReaders, p.plan.weights.stages);
}

struct Work {
  Position tile;
  int turn;  // which phase of y

  __device__ __forceinline__ Work(const Pipeline& p, int index) : tile(p.schedule.at(index)) {
    const auto [quotient, remainder] = p.phase_columns.divide(tile.column);
    turn = quotient, tile.column = remainder;
  }
};

// Calls `f(group, input)` for each stage of the signal in one tile. A phase of y that no tap
// reaches gets one product of zeros, from outside both operands.
template <class T, class F>
__device__ __forceinline__ void for_each_stage(const Pipeline& p, int turn, F f) {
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
__device__ __forceinline__ int count_kept_lines(const Pipeline& p, int entry, int phase, int line) {
  if (!p.in.lengths) return INT32_MAX;
  const unsigned steps = max(p.in.lengths[entry], phase) - phase, phases = p.plan.taps.x_phases;
  return clamp(int64_t{(steps + phases - 1) / phases} - line, 0, INT32_MAX);
}

// `after_tile(work, ring, reserve)` may put more stages in the ring.
template <class T, bool kHasActivators, class F>
__device__ __forceinline__ void load_signal(const Pipeline& p, SignalRing ring, Header& header,
                                            F after_tile) {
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
    after_tile(work, ring, reserve);
  }
  if (kHasActivators && p.uses_activators) reserve(0, {StageNote::kEnd});
}

// So may `after_tile(ring)`.
template <class T, class Tile, class F>
__device__ __forceinline__ void load_weights(const Pipeline& p, WeightRing ring, F after_tile) {
  cute::prefetch_tma_descriptor(&p.weights);
  for (int index = blockIdx.x; index < p.schedule.count(); index += gridDim.x) {
    const Work work(p, index);
    for_each_stage<T>(p, work.turn, [&](const TapGroup& group, int input) {
#pragma unroll 1
      for (int i = 0; i < group.count; ++i, ring.advance()) {
        load_tap(p.weights, p.transposed, Tile::kColumns, p.plan.weight_box_lines,
                 ring.reserve(p.plan.tap_bytes), &ring.stage(),
                 {work.tile.column, input, p.plan.taps.stored(group, i)});
      }
    });
    after_tile(ring);
    if (p.plan.resident) return;
  }
}

// `prepare(input)` returns the functor `f(stage, note)` for the stages up to the next of the
// signal, which starts at that input. It is called before they land, so that its own loads cost no
// time.
template <class T, class Prepare>
__device__ __forceinline__ void rewrite_stages(const Pipeline& p, Header& header, Prepare prepare) {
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

template <class T, class Tile, int kWarps, Prologues kPrologues>
__device__ __forceinline__ void run_if_activator(const Pipeline& p, Header& header, int warp) {
  constexpr int kConsumerWarps = kConsumers * kWarpgroupWarps;
  const bool is_last_warpgroup = warp >= kWarpgroupWarps + kConsumerWarps;
  if (!p.uses_activators || !(is_last_warpgroup || (kLoaders <= warp && warp < kWarpgroupWarps)))
    return;
  warp -= kLoaders + is_last_warpgroup * kConsumerWarps;
  const int lines = p.plan.signal_boxes * p.plan.signal_box_lines;
  if (kPrologues != Prologues::kNamedAndSlopes && p.in.snake.alpha) {
    return rewrite_stages<T>(p, header, [&](int input) {
      return [&, snake = StageSnake<T>(p.in.snake, input, p.inputs)](char* stage, StageNote note) {
        snake.template apply<kWarps>(stage, lines, note.kept, warp);
      };
    });
  }
  rewrite_stages<T>(p, header, [&](int) {
    return [&](char* stage, StageNote note) {
      const Activator<T, kWarps> activator{warp};
      const bool is_primal =
          kPrologues == Prologues::kNamedAndSlopes && note.content == StageNote::kPrimal;
      if (kPrologues != Prologues::kSnake) {
        activator.rewrite(stage, is_primal ? Tile::kRows : lines, p.activation, is_primal);
      }
      activator.clear(stage, lines, note.kept);
    };
  });
}

// For a consumer.
__device__ __forceinline__ int acquire_signal(const Pipeline& p, const SignalRing& ring,
                                              Header& header) {
  const int offset = ring.acquire();
  if (p.uses_activators) header.activated[ring.index].wait(ring.phase);
  return offset;
}

// A consumer's part of one tile. One tap's products stay in flight while the next start. It calls
// `all_started()` before it waits for the last.
template <class T, Major kWeights, int kBoxes, int kCount, class F>
__device__ __forceinline__ void multiply_tile(const Pipeline& p, float (&sums)[kBoxes][kCount],
                                              int consumer, int turn, SignalRing& signal,
                                              WeightRing& weights, Header& header, F all_started) {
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
  all_started();
  cute::warpgroup_wait<0>();
  fence(sums);
  signal.release_previous();
  p.plan.resident ? void(weights.phase = 0) : weights.release_previous();
}

}  // namespace jaxkern::sm90
