// Matrix products on Hopper's tensor cores, with a fused epilogue.
//
// One block stays on each multiprocessor and takes tiles in turn. Its first warpgroup is the
// producer, where one thread keeps TMA loading a ring of stages. The others are consumers: they
// multiply from the ring with wgmma, then run the epilogue while the producer fills it for the next
// tile. The tensor cores bound its speed, and on long products the chip's power limit bounds those.
#include <cutlass/arch/reg_reconfig.h>

#include "cuda/hopper/epilogue.cuh"
#include "cuda/hopper/matmul.h"
#include "cuda/hopper/partial_sums.cuh"
#include "cuda/hopper/tensor_map.cuh"

namespace jaxkern::hopper {
namespace {

template <class Tile>
struct Shared {
  Stage<Tile> stages[Tile::kStages];
  Staging staging[4 * Tile::kConsumers][Tile::kStagings];
  float2 biases[Tile::kConsumers][128];
  Barriers<Tile> barriers;
};

// Multiplies with the instructions for the way that the operands lie.
template <class T, class Tile, int kCount, class F>
__device__ __forceinline__ void multiply_any_order(const Parameters& p, float (&sums)[kCount],
                                                   int box_row, Ring<Tile>& ring, F on_issued) {
  const auto multiply = [&]<Major kA, Major kB>() {
    multiply_tile<T, kA, kB>(sums, box_row, p.steps, ring, on_issued);
  };
  if constexpr (Tile::kParts == 2) {
    multiply_split_tile(sums, box_row, p.steps, ring);
  } else if constexpr (sizeof(T) == 4) {
    multiply.template operator()<Major::K, Major::K>();
  } else {
    switch (2 * p.args.a_transposed + p.args.b_transposed) {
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
  // The shuffle tells the compiler that this is the same for a whole warp.
  const int consumer = __shfl_sync(kWholeWarp, threadIdx.x / 128, 0) - 1;
  const int rank = cute::block_rank_in_cluster();

  if (threadIdx.x == 0) shared.barriers.init(p.cluster);
  if (threadIdx.x == kWarp) {
    cute::prefetch_tma_descriptor(&p.a), cute::prefetch_tma_descriptor(&p.b[0]);
  }
  if (consumer >= 0) shared.biases[consumer][threadIdx.x % 128] = {};
  p.cluster > 1 ? cute::cluster_sync() : __syncthreads();

  Ring<Tile> ring{shared.stages, shared.barriers, unsigned(p.cluster)};
  const int first = cute::cluster_id_in_grid().x, clusters = cute::cluster_grid_dims().x;
  constexpr bool kMovesRegisters = Tile::kConsumers > 1;  // their sums need more than a fair share
  constexpr int kProducerRegisters = Tile::kParts == 2 ? 24 : 40;
  if (consumer < 0) {
    if constexpr (kMovesRegisters) cutlass::arch::warpgroup_reg_dealloc<kProducerRegisters>();
    if (threadIdx.x < kWarp && cute::elect_one_sync()) {
      for (int index = first; index < p.schedule.count(); index += clusters) {
        load_tile<T>(p, p.schedule.at(index, rank * Tile::kRows), rank, ring);
      }
    }
    __syncwarp();
  } else {
    if constexpr (kMovesRegisters)
      cutlass::arch::warpgroup_reg_alloc<(504 - kProducerRegisters) / 2>();
    Epilogue<T, Tile> epilogue(p, shared.staging[threadIdx.x / kWarp - 4], shared.biases[consumer],
                               consumer);
    float sums[Tile::kColumns / 2];
    constexpr int kTurns = Tile::kTakesTurns ? 2 : 1, kTurnBarrier = Tile::kConsumers;
    for (int index = first + consumer % kTurns * clusters; index < p.schedule.count();
         index += kTurns * clusters) {
      epilogue.begin(p.schedule.at(index, rank * Tile::kRows));
      if (Tile::kTakesTurns && index > first) {
        ring.skip(p.steps);
        cutlass::arch::NamedBarrier::sync(256, kTurnBarrier + consumer);
      }
      multiply_any_order<T>(p, sums, consumer % Tile::kBoxesDown, ring, [&] {
        if (Tile::kTakesTurns && index + clusters < p.schedule.count()) {
          cutlass::arch::NamedBarrier::arrive(256, kTurnBarrier + 1 - consumer);
        }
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
  // With the type TFLOAT32, TMA rounds what wgmma would truncate.
  constexpr auto kType = sizeof(T) == 2      ? CU_TENSOR_MAP_DATA_TYPE_UINT16
                         : Tile::kParts == 1 ? CU_TENSOR_MAP_DATA_TYPE_TFLOAT32
                                             : CU_TENSOR_MAP_DATA_TYPE_FLOAT32;
  const int a_lines = args.a_transposed ? kBox : std::min<int64_t>(round_up(args.m, 8), kBox);
  const auto operand = [&](const Matrix& matrix, int64_t lines, int64_t columns, bool transposed,
                           int box_lines = kBox) {
    if (transposed) std::swap(lines, columns);
    return make_tensor_map(kType, matrix, args.batch, lines, columns, box_lines);
  };
  const auto result = [&](const Matrix& matrix) {
    return matrix.data && !args.float_result
               ? make_tensor_map(kType, matrix, args.batch, args.m, args.n, kWarpRows)
               : CUtensorMap{};
  };
  return {operand(args.a, args.m, args.k, args.a_transposed, a_lines),
          {operand(args.b[0], args.k, args.n, args.b_transposed),
           args.gated ? operand(args.b[1], args.k, args.n, args.b_transposed) : CUtensorMap{}},
          result(args.y),
          {result(args.z[0]), result(args.z[1])},
          args,
          Schedule(Tile{}, args, plan),
          plan.cluster,
          count_steps<T, Tile>(args, plan),
          a_lines};
}

int multiprocessors() { return device_attribute(cudaDevAttrMultiProcessorCount); }

}  // namespace

bool can_multiply(const MatmulArgs& args) {
  for (const Matrix& matrix :
       {args.a, args.b[0], args.b[1], args.bias[0], args.bias[1], args.y, args.z[0], args.z[1]}) {
    if (widest_unit(matrix.data, 2 * matrix.pitch, 2 * args.n) < 16) return false;
  }
  // TMA's coordinates are 32 bits, and split operands are twice as long.
  const int64_t depth = args.k * (args.dtype == DType::kFloat32 ? 2 : 1);
  for (const int64_t size : {args.batch, args.m, args.n, depth}) {
    if (size == 0 || size > INT32_MAX - 4096) return false;
  }
  return floats_to_copy(args) <= std::ssize(args.workspace) &&
         device_attribute(cudaDevAttrComputeCapabilityMajor) == 9;
}

void multiply(Executor stream, const MatmulArgs& args, Plan plan) {
  for_each_tile(args, [&]<class T, class Tile>(int tile) {
    if (tile != plan.tile) return;
    const Parameters parameters =
        make_parameters<T, Tile>(plan.stretches > 1 ? into_partial_sums(args) : args, plan);
    const int clusters = std::min(parameters.schedule.count(), multiprocessors() / plan.cluster);
    launch(matmul_kernel<T, Tile>,
           {clusters * plan.cluster, Tile::kThreads, sizeof(Shared<Tile>), unsigned(plan.cluster)},
           stream, parameters);
    if (plan.stretches > 1) add_stretches<T>(stream, args, plan.stretches);
  });
}

void matmul(Executor stream, const MatmulArgs& args) {
  const MatmulArgs ready = copy_operands(stream, args);
  multiply(stream, ready, choose_plan(ready, multiprocessors()));
}

}  // namespace jaxkern::hopper
