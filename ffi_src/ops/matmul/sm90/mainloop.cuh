// The Hopper product's main loop: a ring of shared-memory stages that TMA fills and wgmma drains.
#pragma once

#include <cutlass/arch/barrier.h>

#include <cute/arch/copy_sm90_tma.hpp>

#include "cuda/hopper/schedule.cuh"
#include "cuda/hopper/tf32.cuh"
#include "cuda/hopper/wgmma.cuh"
#include "cuda/launch.cuh"

namespace jaxkern::hopper {

struct Parameters {
  CUtensorMap a, b[2], y, z[2];
  MatmulArgs args;
  Schedule schedule;
  int cluster;  // its size: 1 or 2
  int steps;
  int a_lines;  // that TMA fills in a box. The others belong to no row of the result.
};

// One step along the sum: a line of each row and column.
template <class Tile>
struct Stage {
  Box a[Tile::kParts][Tile::kBoxesDown], b[Tile::kParts][Tile::kBoxesAcross];
};

template <class Tile>
struct Barriers {
  cutlass::arch::ClusterTransactionBarrier full[Tile::kStages];  // this block's bytes have landed
  cutlass::arch::ClusterBarrier empty[Tile::kStages];            // the whole cluster has read them

  __device__ __forceinline__ void init(int cluster) {
    for (int stage = 0; stage < Tile::kStages; ++stage) {
      full[stage].init(1);
      empty[stage].init(4 * Tile::kBoxesDown * cluster);
    }
    cutlass::arch::fence_barrier_init();
  }
};

template <class Tile>
struct Ring {
  Stage<Tile>* stages;
  Barriers<Tile>& barriers;
  const unsigned cluster;
  int index = 0;
  unsigned phase = 0;

  __device__ __forceinline__ void advance() {
    if (++index == Tile::kStages) index = 0, phase ^= 1;
  }

  __device__ __forceinline__ void skip(unsigned steps) {
    phase ^= (index + steps) / Tile::kStages % 2;
    index = (index + steps) % Tile::kStages;
  }

  // Waits for the current stage to land, and returns its offset in bytes.
  __device__ __forceinline__ int acquire() const {
    barriers.full[index].wait(phase);
    return index * sizeof(Stage<Tile>);
  }

  // Tells each producer in the cluster that this warp has read the stage before the current one.
  __device__ __forceinline__ void release_previous() const {
    const unsigned lane = threadIdx.x % kWarp;
    barriers.empty[(index ? index : Tile::kStages) - 1].arrive(lane, lane < cluster);
  }
};

// The producer's part of one tile, run by a single thread. `rank` is its block's in the cluster.
template <class T, class Tile>
__device__ __forceinline__ void load_tile(const Parameters& p, Position tile, int rank,
                                          Ring<Tile>& ring) {
  constexpr int kDepth = kLineBytes / sizeof(T), kHalf = Tile::kBoxesAcross / 2;
  constexpr auto kHint = uint64_t(cute::TMA::CacheHintSm90::EVICT_NORMAL);
  const MatmulArgs& args = p.args;
  int k = tile.stretch * p.steps * Tile::kParts * kDepth;
  for (int step = 0; step < p.steps; ++step, ring.advance()) {
    Stage<Tile>& stage = ring.stages[ring.index];
    auto* const full = reinterpret_cast<uint64_t*>(&ring.barriers.full[ring.index]);
    ring.barriers.empty[ring.index].wait(ring.phase ^ 1);
    ring.barriers.full[ring.index].arrive_and_expect_tx(sizeof(stage.b) +
                                                        sizeof(stage.a) / kBox * p.a_lines);
#pragma unroll
    for (int part = 0; part < Tile::kParts; ++part, k += kDepth) {
#pragma unroll
      for (int box = 0; box < Tile::kBoxesDown; ++box) {
        const int row = tile.row + box * kBox, entry = args.a.batch_stride ? tile.entry : 0;
        cute::SM90_TMA_LOAD_3D::copy(&p.a, full, kHint, &stage.a[part][box],
                                     args.a_transposed ? row : k, args.a_transposed ? k : row,
                                     entry);
      }
#pragma unroll
      for (int box = 0; box < Tile::kBoxesAcross; ++box) {
        // A gated tile has the value's columns in its left half and the gate's in its right.
        const int side = args.gated && box >= kHalf;
        const int column = tile.column + (box - side * kHalf) * kBox;
        const int entry = args.b[0].batch_stride ? tile.entry : 0;
        const int inner = args.b_transposed ? k : column, outer = args.b_transposed ? column : k;
        Box* const to = &stage.b[part][box];
        if (p.cluster == 1) {
          cute::SM90_TMA_LOAD_3D::copy(&p.b[side], full, kHint, to, inner, outer, entry);
        } else if (box % 2 == rank) {
          cute::SM90_TMA_LOAD_MULTICAST_3D::copy(&p.b[side], full, 0b11, kHint, to, inner, outer,
                                                 entry);
        }
      }
    }
  }
}

// A consumer warpgroup's part of one tile. One step's products stay in flight while the next start.
template <class T, Major kA, Major kB, class Tile, int kCount, class F>
__device__ __forceinline__ void multiply_tile(float (&sums)[kCount], int box_row, int steps,
                                              Ring<Tile>& ring, F on_issued) {
  const Descriptor<kA> a(&ring.stages->a[0][box_row]);
  const Descriptor<kB> b(ring.stages->b[0]);
  fence(sums);
#pragma unroll 1
  for (int step = 0; step < steps; ++step, ring.advance()) {
    const int stage = ring.acquire();
    cute::warpgroup_arrive();
    wgmma<T>(sums, a + stage, b + stage, step > 0);
    cute::warpgroup_commit_batch();
    cute::warpgroup_wait<1>();
    if (step > 0) ring.release_previous();
  }
  on_issued();
  cute::warpgroup_wait<0>();
  fence(sums);
  ring.release_previous();
}

// The same for split operands: high × high + (high × low + low × high).
//
// Tensor cores truncate as they accumulate, a bias that grows with the sum's length. So each step's
// leading product starts from zero and is added with rounding, while they run the two corrections.
// Those are too small for their truncation to matter.
template <class Tile, int kCount>
__device__ __forceinline__ void multiply_split_tile(float (&sums)[kCount], int box_row, int steps,
                                                    Ring<Tile>& ring) {
  const Stage<Tile>& first = *ring.stages;
  const Descriptor<Major::K> a_high(&first.a[0][box_row]), a_low(&first.a[1][box_row]);
  const Descriptor<Major::K> b_high(first.b[0]), b_low(first.b[1]);
  float leading[kCount], corrections[kCount];
#pragma unroll
  for (float& sum : sums) sum = 0;
  fence(corrections);
#pragma unroll 1
  for (int step = 0; step < steps; ++step, ring.advance()) {
    const int stage = ring.acquire();
    fence(leading);
    cute::warpgroup_arrive();
    wgmma<float>(leading, a_high + stage, b_high + stage, false);
    cute::warpgroup_commit_batch();
    wgmma<float>(corrections, a_high + stage, b_low + stage, step > 0);
    wgmma<float>(corrections, a_low + stage, b_high + stage, true);
    cute::warpgroup_commit_batch();
    cute::warpgroup_wait<1>();
    fence(leading);
    if (step > 0) ring.release_previous();
#pragma unroll
    for (int i = 0; i < kCount; ++i) sums[i] += leading[i];
  }
  cute::warpgroup_wait<0>();
  fence(corrections);
  ring.release_previous();
#pragma unroll
  for (int i = 0; i < kCount; ++i) sums[i] = add_correction(sums[i], corrections[i]);
}

}  // namespace jaxkern::hopper
