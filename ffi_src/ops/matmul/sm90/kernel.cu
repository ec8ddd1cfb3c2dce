// Matrix products on Hopper's tensor cores, with a fused epilogue.
//
// One block stays on each multiprocessor and takes tiles in turn. Its first warpgroup has the
// producers, which keep TMA loading a ring of stages. The others are consumers: they multiply from
// the ring with wgmma, then run the epilogue while the producers fill it for the next tile. The
// tensor cores bound its speed, and on long products the chip's power limit bounds those.
//
// TMA is slow on lines that start in the middle of a sector, and then the loads bound it instead.
// Two blocks may therefore form a cluster, and each load half of the b that both need.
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

template <class Tile>
__device__ __forceinline__ bool is_thin(const Parameters& p, int index) {
  return Tile::kMayBeThin && index >= p.schedule.count();
}

// A cluster's tile after `index`. With thin tiles, each wave is dealt in the opposite order to the
// one before, so that a cluster which has had one gets the next.
template <class Tile>
__device__ __forceinline__ int next_tile(const Parameters& p, int index, int stride) {
  const bool has_edge = Tile::kMayBeThin && p.edge_column;
  return has_edge ? index + 2 * (stride - index % stride) - 1 : index + stride;
}

// TMA is slow to make zeros, so the last row of tiles moves up to end with the matrix. Where it
// then overlaps the row before, both store the same bits.
template <class Tile>
__device__ __forceinline__ Position locate(const Parameters& p, int index) {
  const bool thin = is_thin<Tile>(p, index);
  Position tile = (thin ? p.edge : p.schedule).at(thin ? index - p.schedule.count() : index);
  if (thin) tile.column = p.edge_column;
  const int row = tile.row + cute::block_rank_in_cluster() * Tile::kRows;
  tile.row = max(min(row, tiled_shape<Tile>(p.out).rows - Tile::kRows), 0);
  return tile;
}

template <class T, class Tile>
__global__ void __launch_bounds__(Tile::kThreads, 1)
    matmul_kernel(const __grid_constant__ Parameters p) {
  static_assert(sizeof(Shared<Tile>) <= kSharedBytes);
  extern __shared__ Box memory[];
  auto& shared = *reinterpret_cast<Shared<Tile>*>(memory);
  const int consumer = consumer_index();

  if (threadIdx.x == 0) shared.barriers.init(kWarpgroupWarps * Tile::kBoxesDown * p.cluster);
  if (threadIdx.x == kWarp) {
    cute::prefetch_tma_descriptor(&p.a), cute::prefetch_tma_descriptor(&p.b[0]);
  }
  if (Tile::kIsDeferred && p.out.residual_count && threadIdx.x == 2 * kWarp) {
    for (LoadBarrier& landed : shared.residual_landed) landed.init(1);
    cutlass::arch::fence_barrier_init();
  }
  if (consumer >= 0) shared.biases[consumer].clear();
  p.cluster > 1 ? cute::cluster_sync() : __syncthreads();

  TileRing<Tile> ring{.stages = shared.stages, .barriers = shared.barriers, .cluster = p.cluster};
  const int first = cute::cluster_id_in_grid().x, clusters = cute::cluster_grid_dims().x;
  using Registers = RegisterShares<Tile::kConsumers, Tile::k3xTf32 ? 24 : 40>;
  if (consumer < 0) {
    Registers::give_as_producer();
    const int warp = warp_index();
    const Producer<T, Tile> producer(p, warp);
    if (warp < producer.kCount && cute::elect_one_sync()) {
      for (int index = first; index < p.tiles; index = next_tile<Tile>(p, index, clusters)) {
        producer.load(locate<Tile>(p, index), is_thin<Tile>(p, index), ring);
      }
    }
    __syncwarp();
  } else {
    Registers::take_as_consumer();
    auto epilogue = make_epilogue<T>(p, shared, consumer);
    float sums[1][Tile::kColumns / 2];
    const int box_row = consumer % Tile::kBoxesDown;
    constexpr int kStride = Tile::kPingPong ? 2 : 1;
    for (int index = first + consumer % kStride * clusters; index < p.tiles;
         index = next_tile<Tile>(p, index, kStride * clusters)) {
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
        multiply_tile<T, Tile>(
            p, sums[0], box_row, is_thin<Tile>(p, index), ring, is_busy, [&](bool is_last_step) {
              if constexpr (Tile::kIsDeferred) epilogue.overlap(is_last_step);
              const bool is_awaited = Tile::kPingPong && index + clusters < p.tiles;
              if (is_last_step && is_awaited) PingPong::hand_over(consumer);
            });
      }
      epilogue.finish(sums);
    }
    epilogue.drain();
  }
  // The other block may still arrive at this one's barriers.
  if (p.cluster > 1) cute::cluster_arrive_relaxed(), cute::cluster_wait();
}

template <class T, class Tile>
Parameters make_parameters(const MatmulArgs& args, Plan plan) {
  // 3xTF32's operands are rounded already.
  using Loaded = std::conditional_t<std::is_same_v<T, float> && !Tile::k3xTf32, RoundedToTf32, T>;
  const Epilogue& out = args.out;
  const auto operand = [&](const Matrix& matrix, int64_t lines, int64_t columns, bool transposed,
                           int box_lines) {
    if (transposed) std::swap(lines, columns);
    return make_tensor_map<Loaded>(matrix, out.batch, lines, columns, box_lines);
  };
  const auto [rows, columns] = tiled_shape<Tile>(out);
  const auto schedule_of = [&](int64_t width) {
    return Schedule({plan.splits, out.batch, rows, width}, Tile::kRows * plan.cluster,
                    Tile::kColumns / out.sides());
  };
  const int edge_column = plan.thin_edge ? columns - columns % Tile::kColumns : 0;
  Parameters p{.schedule = schedule_of(plan.thin_edge ? edge_column : columns),
               .edge = schedule_of(1),
               .edge_column = edge_column,
               .steps = count_steps<T, Tile>(args, plan),
               .cluster = unsigned(plan.cluster),
               .out = out};
  p.tiles = p.schedule.count() + plan.thin_edge * p.edge.count();

  const int b_lines = kBox / plan.cluster;
  if constexpr (Tile::kIsSwapped) {
    p.a_lines = kBox;
    p.a = operand(args.b[0], args.k, out.n, false, kLineElements<T>);
    p.b[0] = operand(args.a, out.m, args.k, false, b_lines);
    p.a_transposed = p.b_transposed = true;
    p.a_batched = args.b[0].batch_stride, p.b_batched = args.a.batch_stride;
  } else {
    p.a_lines = args.a_transposed ? kBox : std::min<int64_t>(round_up(out.m, 8), kBox);
    p.a = operand(args.a, out.m, args.k, args.a_transposed, p.a_lines);
    for (int side = 0; side < out.sides(); ++side) {
      p.b[side] = operand(args.b[side], args.k, out.n, args.b_transposed, b_lines);
    }
    p.results = EpilogueMaps::make<T>(out, out.m, out.n);
    p.a_transposed = args.a_transposed, p.b_transposed = args.b_transposed;
    p.a_batched = args.a.batch_stride, p.b_batched = args.b[0].batch_stride;
  }
  return p;
}

template <class T, class Tile>
void launch_plan(Executor stream, MatmulArgs args, Plan plan, int multiprocessors) {
  const Epilogue out = args.out;
  if (plan.splits > 1) args.out = into_partial_sums(out, plan.splits, args.workspace);
  const Parameters p = make_parameters<T, Tile>(args, plan);
  // Where power bounds the speed, even waves on fewer blocks end sooner than a ragged last one.
  const int most = multiprocessors / plan.cluster, waves = ceil_div(p.tiles, most);
  const bool is_long = waves > 2 && p.steps >= 32 && !plan.thin_edge;
  const int clusters = is_long ? ceil_div(p.tiles, waves) : std::min(p.tiles, most);
  launch(matmul_kernel<T, Tile>,
         {clusters * plan.cluster, Tile::kThreads, sizeof(Shared<Tile>), p.cluster}, stream, p);
  if (plan.splits > 1) reduce_splits<T>(stream, args.out.z[0], plan.splits, out);
}

void launch_product(Executor stream, const MatmulArgs& args, int multiprocessors) {
  const CopiedProduct copied = *plan_copies(args);
  const Plan plan = choose_plan(args, copied, multiprocessors);
  for_each_tile(args, [&]<class T, class Tile>(int tile) {
    if (tile != plan.tile) return;
    if (!Tile::kIsSwapped) launch_copies(stream, copied.copies);
    launch_plan<T, Tile>(stream, Tile::kIsSwapped ? args : copied.args, plan, multiprocessors);
  });
}

}  // namespace

void matmul(Executor stream, const MatmulArgs& args) {
  const int multiprocessors = device_attribute(cudaDevAttrMultiProcessorCount);
  const auto parts = peel_remainder(args, multiprocessors);
  if (!parts) return launch_product(stream, args, multiprocessors);
  for (const MatmulArgs& part : *parts) launch_product(stream, part, multiprocessors);
}

}  // namespace jaxkern::sm90
