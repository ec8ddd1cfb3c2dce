// Matrix products on Hopper's tensor cores, with a fused epilogue.
//
// One block stays on each multiprocessor and takes tiles in turn. Its first warpgroup is the
// producer, where one thread keeps TMA loading a ring of stages. The others are consumers: they
// multiply from the ring with wgmma, then run the epilogue while the producer fills it for the next
// tile. The tensor cores bound its speed, and on long products the chip's power limit bounds those.
#include "ops/matmul/sm90/kernel.h"
#include "ops/matmul/sm90/mainloop.cuh"
#include "ops/matmul/sm90/plan.h"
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
};

// Multiplies with the instructions for the way that the operands lie.
template <class T, class Tile, int kCount, class F>
__device__ __forceinline__ void multiply_any_order(const Parameters& p, float (&sums)[kCount],
                                                   int box_row, TileRing<Tile>& ring, F on_issued) {
  const auto multiply = [&]<Major kA, Major kB>() {
    multiply_tile<T, kA, kB, Tile>(sums, box_row, p.steps, ring, on_issued);
  };
  if constexpr (Tile::k3xTf32) {
    multiply_3xtf32<Tile>(sums, box_row, p.steps, ring);
  } else if constexpr (!Element<T>::kMayBeMnMajor) {
    multiply.template operator()<Major::K, Major::K>();
  } else {
    switch (2 * p.a_transposed + p.b_transposed) {
      case 0: return multiply.template operator()<Major::K, Major::MN>();
      case 1: return multiply.template operator()<Major::K, Major::K>();
      case 2: return multiply.template operator()<Major::MN, Major::MN>();
      default: return multiply.template operator()<Major::MN, Major::K>();
    }
  }
}

template <class T, class Tile>
__global__ void __launch_bounds__(Tile::kThreads, 1)
    matmul_kernel(const __grid_constant__ Parameters p) {
  extern __shared__ Box memory[];
  auto& shared = *reinterpret_cast<Shared<Tile>*>(memory);
  const int consumer = consumer_index();
  const int rank = cute::block_rank_in_cluster();

  if (threadIdx.x == 0) shared.barriers.init(kWarpgroupWarps * Tile::kBoxesDown * p.cluster);
  if (threadIdx.x == kWarp) {
    cute::prefetch_tma_descriptor(&p.a), cute::prefetch_tma_descriptor(&p.b[0]);
  }
  if (consumer >= 0) shared.biases[consumer].clear();
  p.cluster > 1 ? cute::cluster_sync() : __syncthreads();

  TileRing<Tile> ring{shared.stages, shared.barriers, unsigned(p.cluster)};
  const int first = cute::cluster_id_in_grid().x, clusters = cute::cluster_grid_dims().x;
  using Registers = RegisterShares<Tile::kConsumers, Tile::k3xTf32 ? 24 : 40>;
  if (consumer < 0) {
    Registers::give_as_producer();
    if (threadIdx.x < kWarp && cute::elect_one_sync()) {
      for (int index = first; index < p.schedule.count(); index += clusters) {
        load_tile<T, Tile>(p, p.schedule.at(index, rank * Tile::kRows), rank, ring);
      }
    }
    __syncwarp();
  } else {
    Registers::take_as_consumer();
    TileEpilogue<T, Tile::kColumns, Tile::kStagings> epilogue(
        p.out, p.results, shared.staging[threadIdx.x / kWarp - kWarpgroupWarps],
        shared.biases[consumer], consumer);
    float sums[1][Tile::kColumns / 2];
    constexpr int kStride = Tile::kPingPong ? 2 : 1;
    for (int index = first + consumer % kStride * clusters; index < p.schedule.count();
         index += kStride * clusters) {
      epilogue.begin(p.schedule.at(index, rank * Tile::kRows), consumer % Tile::kBoxesDown);
      if (Tile::kPingPong && index > first) {
        ring.skip(p.steps);
        PingPong::wait(consumer);
      }
      multiply_any_order<T, Tile>(p, sums[0], consumer % Tile::kBoxesDown, ring, [&] {
        if (Tile::kPingPong && index + clusters < p.schedule.count()) PingPong::hand_over(consumer);
      });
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
  const int a_lines = args.a_transposed ? kBox : std::min<int64_t>(round_up(out.m, 8), kBox);
  const auto operand = [&](const Matrix& matrix, int64_t lines, int64_t columns, bool transposed,
                           int box_lines = kBox) {
    if (transposed) std::swap(lines, columns);
    return make_tensor_map<Loaded>(matrix, out.batch, lines, columns, box_lines);
  };
  return {operand(args.a, out.m, args.k, args.a_transposed, a_lines),
          {operand(args.b[0], args.k, out.n, args.b_transposed),
           out.gated() ? operand(args.b[1], args.k, out.n, args.b_transposed) : CUtensorMap{}},
          make_epilogue_maps<T>(out),
          Schedule({plan.splits, out.batch, out.m, out.n}, Tile::kRows * plan.cluster,
                   Tile::kColumns / out.sides()),
          plan.cluster,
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
  const int clusters = std::min(parameters.schedule.count(), multiprocessors / plan.cluster);
  launch(matmul_kernel<T, Tile>,
         {clusters * plan.cluster, Tile::kThreads, sizeof(Shared<Tile>), unsigned(plan.cluster)},
         stream, parameters);
  if (plan.splits > 1) reduce_splits<T>(stream, args.out.z[0], plan.splits, out);
}

}  // namespace

void matmul(Executor stream, const MatmulArgs& given) {
  const CopiedProduct product = *plan_copies(given);
  launch_copies(stream, product.copies);
  const int multiprocessors = device_attribute(cudaDevAttrMultiProcessorCount);
  const Plan plan = choose_plan(product.args, multiprocessors);
  for_each_tile(product.args, [&]<class T, class Tile>(int tile) {
    if (tile == plan.tile) launch_plan<T, Tile>(stream, product.args, plan, multiprocessors);
  });
}

}  // namespace jaxkern::sm90
