// 16-bit matrix products on Hopper's tensor cores, with a fused epilogue.
//
// One block stays on each multiprocessor and takes tiles in turn. Its first warpgroup is the
// producer, where one thread keeps TMA loading a ring of stages. The others are consumers: they
// multiply from the ring with wgmma, then run the epilogue while the producer fills it for the next
// tile. The tensor cores bound its speed, and on long products the chip's power limit bounds those.
#include <cutlass/arch/reg_reconfig.h>

#include "cuda/hopper/epilogue.cuh"
#include "cuda/hopper/matmul.h"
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

template <class Tile>
__device__ __forceinline__ void sync_cluster() {
  Tile::kCluster > 1 ? cute::cluster_sync() : __syncthreads();
}

template <class T, class Tile>
__global__ void __launch_bounds__(Tile::kThreads, 1)
    matmul_kernel(const __grid_constant__ Parameters p) {
  extern __shared__ Box memory[];
  auto& shared = *reinterpret_cast<Shared<Tile>*>(memory);
  // The shuffle tells the compiler that this is the same for a whole warp.
  const int consumer = __shfl_sync(kWholeWarp, threadIdx.x / 128, 0) - 1;
  const int rank = blockIdx.x % Tile::kCluster, steps = ceil_div(int(p.args.k), kBox);

  if (threadIdx.x == 0) shared.barriers.init();
  if (threadIdx.x == kWarp)
    cute::prefetch_tma_descriptor(&p.a), cute::prefetch_tma_descriptor(&p.b[0]);
  if (consumer >= 0) shared.biases[consumer][threadIdx.x % 128] = {};
  sync_cluster<Tile>();

  Ring<Tile> ring{shared.stages, shared.barriers};
  const auto for_each_tile = [&](auto f) {
    for (int index = blockIdx.x / Tile::kCluster; index < p.schedule.count();
         index += gridDim.x / Tile::kCluster) {
      Position tile = p.schedule[index];
      tile.row += rank * Tile::kRows;
      f(tile);
    }
  };
  constexpr bool kMovesRegisters = Tile::kBoxesAcross == 4;  // 128 sums need more than a fair share
  if (consumer < 0) {
    if constexpr (kMovesRegisters) cutlass::arch::warpgroup_reg_dealloc<40>();
    if (threadIdx.x < kWarp && cute::elect_one_sync()) {
      for_each_tile([&](Position tile) { load_tile(p, tile, rank, steps, ring); });
    }
    __syncwarp();
  } else {
    if constexpr (kMovesRegisters) cutlass::arch::warpgroup_reg_alloc<232>();
    Epilogue<T, Tile> epilogue(p, shared.staging[threadIdx.x / kWarp - 4], shared.biases[consumer],
                               consumer);
    float sums[Tile::kColumns / 2];
    for_each_tile([&](Position tile) {
      epilogue.begin(tile);
      switch (2 * p.args.a_transposed + p.args.b_transposed) {
        case 0: multiply_tile<T, Major::K, Major::MN>(sums, consumer, steps, ring); break;
        case 1: multiply_tile<T, Major::K, Major::K>(sums, consumer, steps, ring); break;
        case 2: multiply_tile<T, Major::MN, Major::MN>(sums, consumer, steps, ring); break;
        default: multiply_tile<T, Major::MN, Major::K>(sums, consumer, steps, ring); break;
      }
      epilogue.finish(sums);
    });
    epilogue.drain();
  }
  // The other blocks may still arrive at this one's barriers.
  if constexpr (Tile::kCluster > 1) cute::cluster_arrive_relaxed(), cute::cluster_wait();
}

template <class Tile>
Parameters make_parameters(const MatmulArgs& args) {
  const auto operand = [&](const Matrix& matrix, int64_t lines, int64_t columns, bool transposed) {
    if (transposed) std::swap(lines, columns);
    return make_tensor_map(matrix, args.batch, lines, columns, kBox);
  };
  const auto result = [&](const Matrix& matrix) {
    return matrix.data && !args.float_result
               ? make_tensor_map(matrix, args.batch, args.m, args.n, kWarpRows)
               : CUtensorMap{};
  };
  return {operand(args.a, args.m, args.k, args.a_transposed),
          {operand(args.b[0], args.k, args.n, args.b_transposed),
           args.gated ? operand(args.b[1], args.k, args.n, args.b_transposed) : CUtensorMap{}},
          result(args.y),
          {result(args.z[0]), result(args.z[1])},
          args,
          Schedule(Tile{}, args)};
}

}  // namespace

bool can_multiply(const MatmulArgs& args) {
  for (const Matrix& matrix : {args.a, args.b[0], args.b[1], args.y, args.z[0], args.z[1]}) {
    if (widest_unit(matrix.data, 2 * matrix.pitch, 2 * args.n) < 16) return false;
  }
  for (const int64_t size : {args.batch, args.m, args.n, args.k}) {
    if (size == 0 || size > INT32_MAX - 1024) return false;  // TMA's coordinates are 32 bits
  }
  return (args.dtype == DType::kBFloat16 || args.dtype == DType::kFloat16) &&
         device_attribute(cudaDevAttrComputeCapabilityMajor) == 9;
}

void matmul(Executor stream, const MatmulArgs& args) {
  const int multiprocessors = device_attribute(cudaDevAttrMultiProcessorCount);
  dispatch_tile(args, multiprocessors, [&]<class Tile>(Tile) {
    const Parameters parameters = make_parameters<Tile>(args);
    const int clusters = std::min(parameters.schedule.count(), multiprocessors / Tile::kCluster);
    launch(args.dtype == DType::kBFloat16 ? matmul_kernel<BFloat16, Tile>
                                          : matmul_kernel<Float16, Tile>,
           {clusters * Tile::kCluster, Tile::kThreads, sizeof(Shared<Tile>), Tile::kCluster},
           stream, parameters);
  });
}

}  // namespace jaxkern::hopper
