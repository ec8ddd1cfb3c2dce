// The Hopper product's main loop: a ring of shared-memory stages that TMA fills and wgmma drains.
#pragma once

#include <cutlass/arch/barrier.h>

#include <cute/arch/copy_sm90_tma.hpp>
#include <cute/arch/mma_sm90.hpp>
#include <utility>

#include "cuda/hopper/tiles.cuh"
#include "cuda/launch.cuh"

namespace jaxkern::hopper {

struct Parameters {
  CUtensorMap a, b[2], y, z[2];
  MatmulArgs args;
  Schedule schedule;
};

struct alignas(1024) Box {  // the swizzle repeats every 1024 bytes
  char bytes[kBoxBytes];
};

// One step of 64 along the sum.
template <class Tile>
struct Stage {
  Box a[Tile::kConsumers], b[Tile::kBoxesAcross];
};

template <class Tile>
struct Barriers {
  cutlass::arch::ClusterTransactionBarrier full[Tile::kStages];  // this block's bytes have landed
  cutlass::arch::ClusterBarrier
      empty[Tile::kStages];  // every consumer in the cluster has read them

  __device__ __forceinline__ void init() {
    for (int stage = 0; stage < Tile::kStages; ++stage) {
      full[stage].init(1);
      empty[stage].init(4 * Tile::kConsumers * Tile::kCluster);
    }
    cutlass::arch::fence_barrier_init();
  }
};

template <class Tile>
struct Ring {
  Stage<Tile>* stages;
  Barriers<Tile>& barriers;
  int index = 0;
  unsigned phase = 0;

  __device__ __forceinline__ void advance() {
    if (++index == Tile::kStages) index = 0, phase ^= 1;
  }
};

// The producer's part of one tile, run by a single thread. `rank` is its block's in the cluster.
template <class Tile>
__device__ __forceinline__ void load_tile(const Parameters& p, Position tile, int rank, int steps,
                                          Ring<Tile>& ring) {
  constexpr int kShare = Tile::kBoxesAcross / Tile::kCluster, kHalf = Tile::kBoxesAcross / 2;
  constexpr auto kHint = uint64_t(cute::TMA::CacheHintSm90::EVICT_NORMAL);
  const MatmulArgs& args = p.args;
  for (int k = 0; k < steps * kBox; k += kBox, ring.advance()) {
    Stage<Tile>& stage = ring.stages[ring.index];
    auto* const full = reinterpret_cast<uint64_t*>(&ring.barriers.full[ring.index]);
    ring.barriers.empty[ring.index].wait(ring.phase ^ 1);
    ring.barriers.full[ring.index].arrive_and_expect_tx(sizeof(stage));
#pragma unroll
    for (int i = 0; i < Tile::kConsumers; ++i) {
      const int row = tile.row + i * kBox, entry = args.a.batch_stride ? tile.entry : 0;
      cute::SM90_TMA_LOAD_3D::copy(&p.a, full, kHint, &stage.a[i], args.a_transposed ? row : k,
                                   args.a_transposed ? k : row, entry);
    }
#pragma unroll
    for (int i = 0; i < kShare; ++i) {
      // A gated tile has the value's columns in its left half and the gate's in its right.
      const int box = rank * kShare + i, side = args.gated && box >= kHalf;
      const int column = tile.column + (box - side * kHalf) * kBox;
      const int entry = args.b[side].batch_stride ? tile.entry : 0;
      const int inner = args.b_transposed ? k : column, outer = args.b_transposed ? column : k;
      if constexpr (Tile::kCluster == 1) {
        cute::SM90_TMA_LOAD_3D::copy(&p.b[side], full, kHint, &stage.b[box], inner, outer, entry);
      } else {
        cute::SM90_TMA_LOAD_MULTICAST_3D::copy(&p.b[side], full, (1 << Tile::kCluster) - 1, kHint,
                                               &stage.b[box], inner, outer, entry);
      }
    }
  }
}

using cute::SM90::GMMA::Major;  // which axis of an operand is contiguous: K, or else M or N

// How wgmma finds the operand that starts at `box`, 16 steps of the sum at a time.
template <Major kMajor>
struct Descriptor {
  static constexpr int kLineBytes = 2 * kBox, kUnit = 16;

  cute::GmmaDescriptor first;

  __device__ __forceinline__ explicit Descriptor(const Box* box) {
    first.bitfield.start_address_ = cute::cast_smem_ptr_to_uint(box) / kUnit;
    first.bitfield.leading_byte_offset_ = kBoxBytes / kUnit;
    first.bitfield.stride_byte_offset_ = 8 * kLineBytes / kUnit;
    first.bitfield.layout_type_ = uint8_t(cute::SM90::GMMA::LayoutType::B128);
  }

  __device__ __forceinline__ uint64_t at(int stage_bytes, int slice) const {
    cute::GmmaDescriptor moved = first;
    moved.reg32_[0] += (stage_bytes + slice * 16 * (kMajor == Major::K ? 2 : kLineBytes)) / kUnit;
    return moved;
  }
};

// sums = a @ b, plus sums if `keep`, for 64 rows and 16 steps. Asynchronous.
template <class T, Major kA, Major kB, int kCount>
__device__ __forceinline__ void wgmma(float (&sums)[kCount], uint64_t a, uint64_t b, bool keep) {
  using namespace cute::SM90::GMMA;
  using ForBFloat16 = std::conditional_t<kCount == 128, MMA_64x256x16_F32BF16BF16_SS<kA, kB>,
                                         MMA_64x128x16_F32BF16BF16_SS<kA, kB>>;
  using ForFloat16 = std::conditional_t<kCount == 128, MMA_64x256x16_F32F16F16_SS<kA, kB>,
                                        MMA_64x128x16_F32F16F16_SS<kA, kB>>;
  using Instruction = std::conditional_t<std::is_same_v<T, BFloat16>, ForBFloat16, ForFloat16>;
  [&]<int... kIndices>(std::integer_sequence<int, kIndices...>) {
    Instruction::fma(a, b, sums[kIndices]..., keep ? ScaleOut::One : ScaleOut::Zero);
  }(std::make_integer_sequence<int, kCount>{});
}

// A consumer warpgroup's part of one tile. One step's products stay in flight while the next start.
template <class T, Major kA, Major kB, class Tile, int kCount>
__device__ __forceinline__ void multiply_tile(float (&sums)[kCount], int consumer, int steps,
                                              Ring<Tile>& ring) {
  const Descriptor<kA> a(&ring.stages->a[consumer]);
  const Descriptor<kB> b(ring.stages->b);
  const unsigned lane = threadIdx.x % kWarp;
  const auto release = [&](int stage) {
    if constexpr (Tile::kCluster > 1) {
      ring.barriers.empty[stage].arrive(lane, lane < Tile::kCluster);
    } else if (lane == 0) {
      ring.barriers.empty[stage].arrive();
    }
  };
  const auto fence_sums = [&] {
#pragma unroll
    for (float& sum : sums) cute::warpgroup_fence_operand(sum);
  };

  int previous = 0;
  fence_sums();
#pragma unroll 1
  for (int step = 0; step < steps; ++step, ring.advance()) {
    const int offset = ring.index * sizeof(Stage<Tile>);
    ring.barriers.full[ring.index].wait(ring.phase);
    cute::warpgroup_arrive();
#pragma unroll
    for (int slice = 0; slice < kBox / 16; ++slice) {
      wgmma<T, kA, kB>(sums, a.at(offset, slice), b.at(offset, slice), step > 0 || slice > 0);
    }
    cute::warpgroup_commit_batch();
    cute::warpgroup_wait<1>();
    if (step > 0) release(previous);
    previous = ring.index;
  }
  cute::warpgroup_wait<0>();
  fence_sums();
  release(previous);
}

}  // namespace jaxkern::hopper
