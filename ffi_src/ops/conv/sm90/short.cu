// A 1-D convolution of short clips on Hopper's tensor cores, with a fused epilogue.
//
// The roles and the main loop are like those of pipeline.cuh. But there are too few tiles to fill
// the GPU, or too few steps in a clip to fill a tile. So a tile may hold many clips, and the blocks
// of a cluster each sum a part of its taps and inputs. A block has just that one part, and one
// launch may take several layers. The weights' way from memory bounds the shortest, along with the
// latencies of a launch, a load and two cluster barriers.
#include "ops/conv/sm90/activators.cuh"
#include "ops/conv/sm90/short_epilogue.cuh"
#include "ops/conv/sm90/stage_snake.cuh"
#include "ops/conv/sm90/weights.cuh"
#include "sm90/ring.cuh"
#include "sm90/wgmma.cuh"

namespace jaxkern::sm90 {
namespace {

constexpr int kActivatorsBarrier = 1;

struct Layer {
  SignalMap x;
  CUtensorMap weights;
  ShortLayout layout;
  int tiles, share, inputs, chunks;  // the last two of a group of channels
  Divisor<uint32_t> step_tiles, clip_tiles, column_tiles, clips, group_outputs;
  bool transposed;
  Prologue in;
  Slope slope;
  Epilogue out;
};

struct Parameters {
  Layer layers[kMostMembers];  // by blockIdx.y
  int tile, received_offset;
  TileShape shape;
  Divisor<uint32_t> splits;
};

// The rings' stages follow it.
struct alignas(1024) Header {
  RingBarriers<kMostShortStages> signal, weights;
  cutlass::arch::ClusterBarrier activated[kMostShortStages];
  LoadBarrier received;
  ShortTables tables;
};
static_assert(sizeof(Header) == kShortHeaderBytes);

using StageRing = Ring<char, kMostShortStages>;

// A block's tile, and its part of the sum. That counts taps for a line of inputs: by group of taps,
// then by line, then by tap.
struct Part {
  int entry, line, column, turn;
  int first, end;

  __device__ __forceinline__ Part(const Layer& p, int columns, int tile, int split,
                                  const Divisor<uint32_t>& splits) {
    const auto [rest, step_tile] = p.step_tiles.divide(tile);
    const auto [across, clip_tile] = p.clip_tiles.divide(rest);
    const auto [phase, column_tile] = p.column_tiles.divide(across);
    entry = clip_tile * p.layout.clips, line = step_tile * p.layout.steps;
    column = column_tile * columns, turn = phase;
    const auto [each, spare] = splits.divide(p.layout.taps.count_at(turn) * p.chunks);
    first = split * each + min(split, spare), end = first + each + (split < spare);
  }

  // Calls `f(group, input, tap, end)` for each stage of the signal, with the taps that read it.
  template <class T, class F>
  __device__ __forceinline__ void for_each_stage(const Layer& p, F f) const {
#pragma unroll 1
    for (int index = 0, start = 0; start < end; ++index) {
      const TapGroup group = p.layout.taps.group(turn, index);
      if (group.count == 0) continue;
      int chunk = min(unsigned(max(first - start, 0)) / group.count, p.chunks);
      start += chunk * group.count;
#pragma unroll 1
      for (; chunk < p.chunks && start < end; ++chunk, start += group.count) {
        const int tap = max(first - start, 0), last = min(end - start, group.count);
        if (tap < last) f(group, chunk * kLineElements<T>, tap, last);
      }
    }
  }
};

template <class T>
__device__ __forceinline__ void load_signal(const Layer& p, const Part& part, StageRing ring) {
  const ShortLayout& layout = p.layout;
  const int first_input = p.group_outputs.divide(part.column).quotient * p.inputs;
  part.for_each_stage<T>(p, [&](const TapGroup& group, int input, int, int) {
    LoadBarrier& landed = ring.reserve(layout.loaded_lines() * kLineBytes);
#pragma unroll 1
    for (int box = 0, step = 0; box < layout.signal_boxes; ++box, step += layout.box_steps) {
      p.x.load_clips(landed, &ring.stage() + step * layout.clips * kLineBytes, group.phase,
                     {first_input + input, part.line + group.line + step, part.entry});
    }
    ring.advance();
  });
}

template <class T>
__device__ __forceinline__ void load_weights(const Layer& p, const Part& part, int columns,
                                             StageRing ring) {
  part.for_each_stage<T>(p, [&](const TapGroup& group, int input, int tap, int end) {
#pragma unroll 1
    for (; tap < end; ++tap, ring.advance()) {
      load_tap(p.weights, p.transposed, columns, kBox, ring.reserve(ring.stride), &ring.stage(),
               {part.column, input, p.layout.taps.stored(group, tap)});
    }
  });
}

// Zeros the lines that lie past their clips' lengths. Every activation keeps them zeros.
template <int kActivators>
__device__ __forceinline__ void clear_past_lengths(const Layer& p, const Part& part,
                                                   const TapGroup& group, char* stage, int warp) {
  constexpr int kLineChunks = kLineBytes / kChunkBytes, kClearing = kActivators * kWarp;
#pragma unroll 1
  for (int chunk = warp * kWarp + threadIdx.x % kWarp;
       chunk < p.layout.loaded_lines() * kLineChunks; chunk += kClearing) {
    const auto [line, clip] = p.clips.divide(chunk / kLineChunks);
    const int entry = part.entry + clip;
    const int64_t step =
        int64_t{part.line + group.line + int(line)} * p.layout.taps.x_phases + group.phase;
    if (entry < p.out.batch && step >= p.in.lengths[entry]) {
      reinterpret_cast<uint4*>(stage)[chunk] = {};
    }
  }
  cutlass::arch::NamedBarrier::sync(kClearing, kActivatorsBarrier);
}

template <class T, int kActivators>
__device__ __forceinline__ void activate_stages(const Layer& p, const Part& part, StageRing ring,
                                                Header& header, int warp) {
  // Each pair of a Snake's activators needs some lines. Those past the loaded ones reach no result.
  const int lines = max(round_up(p.layout.loaded_lines(), 8), 4 * kActivators);
  const auto rewrite_stages = [&](auto prepare) {
    part.for_each_stage<T>(p, [&](const TapGroup& group, int input, int, int) {
      const auto f = prepare(input);
      char* const stage = ring.stages + ring.acquire();
      if (p.in.lengths) clear_past_lengths<kActivators>(p, part, group, stage, warp);
      f(stage);
      hand_to_consumers(header.activated[ring.index]);
      ring.advance();
    });
  };
  if (p.in.snake.alpha) {
    return rewrite_stages([&](int input) {
      return [&, snake = StageSnake<T>(p.in.snake, input, p.inputs)](char* stage) {
        snake.template apply<kActivators>(stage, lines, /*kept=*/lines, warp);
      };
    });
  }
  rewrite_stages([&](int) {
    return [&](char* stage) {
      Activator<T, kActivators>{warp}.rewrite(stage, lines, p.in.activation);
    };
  });
}

// A `Ring` would tell the cluster's first block, but here each block has rings of its own.
__device__ __forceinline__ void release_previous(const StageRing& ring) {
  if (threadIdx.x % kWarp == 0)
    ring.barriers.empty[(ring.index ? ring.index : ring.count) - 1].arrive();
}

// A consumer's rows. One tap's products stay in flight while the next start.
template <class T, Major kWeights, int kBoxes, int kCount>
__device__ __forceinline__ void multiply_part(const Layer& p, const Part& part,
                                              float (&sums)[kBoxes][kCount], int consumer,
                                              StageRing signal, StageRing weights, Header& header) {
  const Descriptor<Major::K> first_line(signal.stages + consumer * kBoxes * kBoxBytes);
  const Descriptor<kWeights> first_weights(weights.stages);
  const int tap_bytes = p.layout.taps.dilation * p.layout.clips * kLineBytes;
  bool started = false;
  fence(sums);
  part.for_each_stage<T>(p, [&](const TapGroup&, int input, int first, int end) {
    dispatch_slices(p.inputs - input, kSliceBytes / sizeof(T), [&]<int kSlices>() {
      auto a = first_line + (signal.acquire() + first * tap_bytes);
      if (p.in.exists()) header.activated[signal.index].wait(signal.phase);
      int tap = first;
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
        if (started) release_previous(weights);
        if (started && tap == first) release_previous(signal);
        started = true;
        weights.advance();
        a = a + tap_bytes;
      } while (++tap < end);
    });
    signal.advance();
  });
  cute::warpgroup_wait<0>();
  fence(sums);
}

// One kernel has the main loops of all the tiles with so many activators.
template <class T, int kActivators>
__global__ void __launch_bounds__(count_block_threads(kActivators), 1)
    short_conv_kernel(const __grid_constant__ Parameters all) {
  extern __shared__ Header header[];
  const Layer& p = all.layers[blockIdx.y];
  const ShortLayout& layout = p.layout;
  const auto [tile, split] = all.splits.divide(blockIdx.x);
  if (tile >= p.tiles) return;  // another layer has more
  const int consumer = consumer_index(), warp = warp_index();
  const int busy_consumers = layout.rows() > all.shape.boxes * kBox ? kConsumers : 1;
  const StageRing signal{reinterpret_cast<char*>(header + 1), header->signal, layout.signal.stages,
                         layout.signal.stage_bytes};
  const StageRing weights{signal.stages + layout.signal.bytes(), header->weights,
                          layout.weights.stages, layout.weights.stage_bytes};
  if (threadIdx.x == kWarpgroup) p.x.prefetch_map(), cute::prefetch_tma_descriptor(&p.weights);
  // Lanes would set barriers up one after another, and far more slowly than one thread does.
  if (warp < 3 && cute::elect_one_sync()) {
    if (warp < kLoaders) {
      (warp == 0 ? header->signal : header->weights).init(busy_consumers * kWarpgroupWarps);
    } else {
      for (auto& activated : header->activated) activated.init(kActivators * kWarp);
      header->received.init(1);
      cutlass::arch::fence_barrier_init();
    }
  }
  const Part part(p, all.shape.columns, tile, split, all.splits);
  __syncthreads();
  ClusterSums::announce(all.splits.value());

  using Registers =
      RegisterShares<kConsumers, 40, count_block_threads(kActivators) / kWarpgroup - kConsumers>;
  if (consumer < 0 || consumer >= kConsumers) {
    Registers::give_as_producer();
    if (warp >= kLoaders) {
      const int activator = warp - kLoaders - (consumer > 0) * kConsumers * kWarpgroupWarps;
      if (p.in.exists()) activate_stages<T, kActivators>(p, part, signal, *header, activator);
    } else if (cute::elect_one_sync()) {
      warp == 0 ? load_signal<T>(p, part, signal)
                : load_weights<T>(p, part, all.shape.columns, weights);
    }
    return ClusterSums::stand_by(all.splits.value());
  }
  Registers::take_as_consumer();
  char* const stages = reinterpret_cast<char*>(header + 1);
  const int thread = threadIdx.x - kWarpgroup, columns = all.shape.columns;
  const ClusterSums cluster(
      reinterpret_cast<float*>(stages), reinterpret_cast<float*>(stages + all.received_offset),
      header->received, split, all.splits.value(), p.share, layout.rows(), columns);
  const int rows = cluster.count_rows(split);
  cluster.open();
  const auto [line, clip] = p.clips.divide(cluster.first_row() + thread);
  const int64_t step =
      int64_t{part.line + int(line)} * layout.taps.y_phases + layout.taps.y_phase(part.turn);
  header->tables.fill<T>(p.out, p.slope, thread, thread < rows, part.entry + clip, step,
                         part.column, columns);
  dispatch_tile<kShortTiles>(all.tile, [&]<class Tile>() {
    if constexpr (count_activators({Tile::kBoxes, Tile::kColumns}) == kActivators) {
      float sums[Tile::kBoxes][Tile::kColumns / 2] = {};
      if (consumer < busy_consumers) {
        if (!Element<T>::kMayBeMnMajor || p.transposed) {
          multiply_part<T, Major::K>(p, part, sums, consumer, signal, weights, *header);
        } else if constexpr (Element<T>::kMayBeMnMajor) {
          multiply_part<T, Major::MN>(p, part, sums, consumer, signal, weights, *header);
        }
      }
      cluster.publish(sums, consumer * Tile::kBoxes * kBox);
    }
  });
  cluster.exchange();
  if (p.out.is_linear() && !p.slope.activation) {
    ShortEpilogue<T, 4>::template run<true>(p.out, p.slope, header->tables, cluster, thread, rows,
                                            part.column, columns);
  } else {
    ShortEpilogue<T, 2>::template run<false>(p.out, p.slope, header->tables, cluster, thread, rows,
                                             part.column, columns);
  }
  cluster.close();
}

template <class T>
Layer make_layer(const ConvArgs& args, const ShortLayout& layout, int columns, int splits) {
  const auto divisor = [](int64_t value) { return Divisor<uint32_t>(value); };
  return {SignalMap::make<Loaded<T>>(args.x, args.batch, args.x_steps, args.window.stride,
                                     layout.box_steps, layout.clips),
          make_weights_map<T>(args, args.transposed ? columns : kBox),
          layout,
          int(layout.tiles()),
          ceil_div(layout.rows(), splits),
          int(args.group_inputs()),
          int(count_chunks(args)),
          divisor(layout.step_tiles),
          divisor(layout.clip_tiles),
          divisor(layout.column_tiles),
          divisor(layout.clips),
          divisor(args.group_outputs()),
          args.transposed,
          args.in,
          args.slope,
          args.out};
}

}  // namespace

void launch_plan(Executor stream, std::span<const ConvArgs> layers, const ShortPlan& plan) {
  dispatch_float(layers[0].dtype, [&]<class T>() {
    const TileShape shape = kShortTiles[plan.tile];
    Parameters parameters{{}, plan.tile, plan.ring_bytes(), shape, Divisor<uint32_t>(plan.splits)};
    int64_t tiles = 0;
    for (size_t member = 0; member < layers.size(); ++member) {
      const ShortLayout& layout = plan.layouts[member];
      parameters.layers[member] = make_layer<T>(layers[member], layout, shape.columns, plan.splits);
      tiles = std::max(tiles, layout.tiles());
    }
    const int activators = count_activators(shape);
    const Grid grid{tiles * plan.splits, count_block_threads(activators),
                    size_t(plan.shared_bytes()), unsigned(plan.splits), unsigned(layers.size())};
    launch(activators == 2 ? short_conv_kernel<T, 2> : short_conv_kernel<T, 2 + kWarpgroupWarps>,
           grid, stream, parameters);
  });
}

}  // namespace jaxkern::sm90
