// Matrix products on Hopper's tensor cores, with a fused epilogue.
//
// One block stays on each multiprocessor and takes tiles in turn. Its first warpgroup has the
// producers, which keep TMA loading a ring of stages. The others are consumers: they multiply from
// the ring with wgmma, then run the epilogue while the producers fill it for the next tile. The
// tensor cores bound its speed, and on long products the chip's power limit bounds those. Clusters
// that multicast b measure no faster.
#include "ops/matmul/sm90/kernel.h"
#include "ops/matmul/sm90/mainloop.cuh"
#include "ops/matmul/sm90/plan.h"
#include "ops/matmul/sm90/producer.cuh"
#include "ops/matmul/sm90/swapped.cuh"
#include "sm90/deferred_epilogue.cuh"
#include "sm90/roles.cuh"
#include "sm90/split_k.cuh"

namespace jaxkern::sm90 {
namespace {

template <class Tile>
struct Shared {
  Stage<Tile> stages[Tile::kStages];
  Staging staging[kWarpgroupWarps * Tile::kConsumers][Tile::kStagings];
  Biases biases[Tile::kConsumers];
  RingBarriers<Tile::kStages> barriers;
  LoadBarrier residual_landed[kWarpgroupWarps * Tile::kConsumers];
};

template <class T, class Tile>
__device__ __forceinline__ auto make_epilogue(const Parameters& p, Shared<Tile>& shared,
                                              int consumer) {
  if constexpr (Tile::kIsSwapped) {
    return SwappedEpilogue<Tile::kColumns>(p.out);
  } else {
    using Type =
        std::conditional_t<Tile::kIsDeferred, DeferredEpilogue<T, Tile::kColumns, Tile::kStagings>,
                           TileEpilogue<T, Tile::kColumns, Tile::kStagings>>;
    const int warp = (Tile::kIsDeferred ? warp_index() : threadIdx.x / kWarp) - kWarpgroupWarps;
    return Type(p.out, p.results, shared.staging[warp], shared.biases[consumer], consumer,
                &shared.residual_landed[warp]);
  }
}

// TMA is slow to make zeros, so the last row of tiles moves up to end with the matrix. Where it
// then overlaps the row before, both store the same bits.
template <class Tile>
__device__ __forceinline__ Position locate(const Parameters& p, int index) {
  Position tile = p.schedule.at(index);
  tile.row = max(min(tile.row, tiled_shape<Tile>(p.out).rows - Tile::kRows), 0);
  return tile;
}

template <class T, class Tile>
__global__ void __launch_bounds__(Tile::kThreads, 1)
    matmul_kernel(const __grid_constant__ Parameters p) {
  static_assert(sizeof(Shared<Tile>) <= kSharedBytes);
  extern __shared__ Box memory[];
  auto& shared = *reinterpret_cast<Shared<Tile>*>(memory);
  const int consumer = consumer_index();

  if (threadIdx.x == 0) shared.barriers.init(kWarpgroupWarps * Tile::kBoxesDown);
  if (threadIdx.x == kWarp) {
    cute::prefetch_tma_descriptor(&p.a), cute::prefetch_tma_descriptor(&p.b[0]);
  }
  if (Tile::kIsDeferred && p.out.residual_count && threadIdx.x == 2 * kWarp) {
    for (LoadBarrier& landed : shared.residual_landed) landed.init(1);
    cutlass::arch::fence_barrier_init();
  }
  if (consumer >= 0) shared.biases[consumer].clear();
  __syncthreads();

  TileRing<Tile> ring{shared.stages, shared.barriers};
  const int first = blockIdx.x, blocks = gridDim.x;
  using Registers = RegisterShares<Tile::kConsumers, Tile::k3xTf32 ? 24 : 40>;
  if (consumer < 0) {
    Registers::give_as_producer();
    const int warp = warp_index();
    const Producer<T, Tile> producer(p, warp);
    if (warp < producer.kCount && cute::elect_one_sync()) {
      for (int index = first; index < p.schedule.count(); index += blocks) {
        producer.load(locate<Tile>(p, index), ring);
      }
    }
    __syncwarp();
  } else {
    Registers::take_as_consumer();
    auto epilogue = make_epilogue<T>(p, shared, consumer);
    float sums[1][Tile::kColumns / 2];
    const int box_row = consumer % Tile::kBoxesDown;
    constexpr int kStride = Tile::kPingPong ? 2 : 1;
    for (int index = first + consumer % kStride * blocks; index < p.schedule.count();
         index += kStride * blocks) {
      epilogue.begin(locate<Tile>(p, index), box_row);
      if (Tile::kPingPong && index > first) {
        ring.skip(p.steps);
        PingPong::wait(consumer);
      }
      if constexpr (Tile::k3xTf32) {
        multiply_3xtf32<Tile>(sums[0], box_row, p.steps, ring);
      } else if constexpr (Tile::kIsSwapped) {
        multiply_swapped<Tile>(sums[0], box_row, p.steps, ring);
      } else {
        const auto is_busy = [&] {
          if constexpr (Tile::kIsDeferred) return epilogue.is_busy();
          return false;
        };
        multiply_tile<T, Tile>(p, sums[0], box_row, ring, is_busy, [&](bool is_last_step) {
          if constexpr (Tile::kIsDeferred) epilogue.overlap(is_last_step);
          const bool is_awaited = Tile::kPingPong && index + blocks < p.schedule.count();
          if (is_last_step && is_awaited) PingPong::hand_over(consumer);
        });
      }
      epilogue.finish(sums);
    }
    epilogue.drain();
  }
}

template <class T, class Tile>
Parameters make_parameters(const MatmulArgs& args, Plan plan) {
  // 3xTF32's operands are rounded already.
  using Loaded = std::conditional_t<std::is_same_v<T, float> && !Tile::k3xTf32, RoundedToTf32, T>;
  const Epilogue& out = args.out;
  const int a_lines = args.a_transposed ? kBox : std::min<int64_t>(round_up(out.m, 8), kBox);
  const auto operand = [&](const Matrix& matrix, int64_t lines, int64_t columns, bool transposed,
                           int box_lines = kBox) {
    if (transposed) std::swap(lines, columns);
    return make_tensor_map<Loaded>(matrix, out.batch, lines, columns, box_lines);
  };
  const auto [rows, columns] = tiled_shape<Tile>(out);
  const Schedule schedule({plan.splits, out.batch, rows, columns}, Tile::kRows,
                          Tile::kColumns / out.sides());
  if constexpr (Tile::kIsSwapped) {
    return {.a = operand(args.b[0], args.k, out.n, false, kLineElements<T>),
            .b = {operand(args.a, out.m, args.k, false)},
            .schedule = schedule,
            .steps = count_steps<T, Tile>(args, plan),
            .a_lines = kBox,
            .a_transposed = true,
            .b_transposed = true,
            .a_batched = args.b[0].batch_stride != 0,
            .b_batched = args.a.batch_stride != 0,
            .out = out};
  }
  return {operand(args.a, out.m, args.k, args.a_transposed, a_lines),
          {operand(args.b[0], args.k, out.n, args.b_transposed),
           out.gated() ? operand(args.b[1], args.k, out.n, args.b_transposed) : CUtensorMap{}},
          make_epilogue_maps<T>(out),
          schedule,
          count_steps<T, Tile>(args, plan),
          a_lines,
          args.a_transposed,
          args.b_transposed,
          args.a.batch_stride != 0,
          args.b[0].batch_stride != 0,
          out};
}

template <class T, class Tile>
void launch_plan(Executor stream, MatmulArgs args, Plan plan, int multiprocessors) {
  const Epilogue out = args.out;
  if (plan.splits > 1) args.out = into_partial_sums(out, plan.splits, args.workspace);
  const Parameters parameters = make_parameters<T, Tile>(args, plan);
  // Where power bounds the speed, even waves on fewer blocks end sooner than a ragged last one.
  const int tiles = parameters.schedule.count(), waves = ceil_div(tiles, multiprocessors);
  const bool is_long = waves > 2 && parameters.steps >= 32;
  const int blocks = is_long ? ceil_div(tiles, waves) : std::min(tiles, multiprocessors);
  launch(matmul_kernel<T, Tile>, {blocks, Tile::kThreads, sizeof(Shared<Tile>)}, stream,
         parameters);
  if (plan.splits > 1) reduce_splits<T>(stream, args.out.z[0], plan.splits, out);
}

}  // namespace

void matmul(Executor stream, const MatmulArgs& args) {
  const CopiedProduct copied = *plan_copies(args);
  const int multiprocessors = device_attribute(cudaDevAttrMultiProcessorCount);
  const Plan plan = choose_plan(args, copied, multiprocessors);
  for_each_tile(args, [&]<class T, class Tile>(int tile) {
    if (tile != plan.tile) return;
    if (!Tile::kIsSwapped) launch_copies(stream, copied.copies);
    launch_plan<T, Tile>(stream, Tile::kIsSwapped ? args : copied.args, plan, multiprocessors);
  });
}

}  // namespace jaxkern::sm90
