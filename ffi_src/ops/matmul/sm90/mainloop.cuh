// The Hopper product's main loop: a ring of shared-memory stages that TMA fills and wgmma drains.
#pragma once

#include "ops/matmul/sm90/tiles.h"
#include "sm90/epilogue.cuh"
#include "sm90/ring.cuh"
#include "sm90/tf32.cuh"
#include "sm90/wgmma.cuh"

namespace jaxkern::sm90 {

// It is kept small: a short product waits for each line of it to reach the constant cache.
struct Parameters {
  CUtensorMap a, b[2];
  EpilogueMaps results;
  Schedule schedule;
  int cluster;  // its size: 1 or 2
  int steps;
  int a_lines;  // that TMA fills in a box. The others belong to no row of the result.
  bool a_transposed, b_transposed, a_batched, b_batched;
  Epilogue out;
};

// One step along the sum: a line of each row and column.
template <class Tile>
struct Stage {
  Box a[Tile::kParts][Tile::kBoxesDown], b[Tile::kParts][Tile::kBoxesAcross];
};

template <class Tile>
using TileRing = Ring<Stage<Tile>, Tile::kStages>;

// The producer's part of one tile, run by a single thread. `rank` is its block's in the cluster.
template <class T, class Tile>
__device__ __forceinline__ void load_tile(const Parameters& p, Position tile, int rank,
                                          TileRing<Tile>& ring) {
  constexpr int kDepth = kLineElements<T>, kHalf = Tile::kBoxesAcross / 2;
  int k = tile.split * p.steps * Tile::kParts * kDepth;
  for (int step = 0; step < p.steps; ++step, ring.advance()) {
    Stage<Tile>& stage = ring.stage();
    LoadBarrier& landed = ring.reserve(sizeof(stage.b) + sizeof(stage.a) / kBox * p.a_lines);
#pragma unroll
    for (int part = 0; part < Tile::kParts; ++part, k += kDepth) {
#pragma unroll
      for (int box = 0; box < Tile::kBoxesDown; ++box) {
        const int row = tile.row + box * kBox, entry = p.a_batched ? tile.entry : 0;
        tma_load(p.a, landed, &stage.a[part][box],
                 {p.a_transposed ? row : k, p.a_transposed ? k : row, entry});
      }
#pragma unroll
      for (int box = 0; box < Tile::kBoxesAcross; ++box) {
        // A gated tile has the value's columns in its left half and the gate's in its right.
        const int side = p.out.gated() && box >= kHalf;
        const int column = tile.column + (box - side * kHalf) * kBox;
        const int entry = p.b_batched ? tile.entry : 0;
        const Corner from{p.b_transposed ? k : column, p.b_transposed ? column : k, entry};
        if (p.cluster == 1) {
          tma_load(p.b[side], landed, &stage.b[part][box], from);
        } else if (box % 2 == rank) {
          tma_multicast(p.b[side], landed, &stage.b[part][box], from, /*blocks=*/0b11);
        }
      }
    }
  }
}

// A consumer warpgroup's part of one tile. One step's products stay in flight while the next start.
template <class T, Major kA, Major kB, class Tile, int kCount, class F>
__device__ __forceinline__ void multiply_tile(float (&sums)[kCount], int box_row, int steps,
                                              TileRing<Tile>& ring, F on_issued) {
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

// The same by 3xTF32: high × high + (high × low + low × high).
//
// Tensor cores truncate as they accumulate, a bias that grows with the sum's length. So each step's
// leading product starts from zero and is added with rounding, while they run the two corrections.
// Those are too small for their truncation to matter.
template <class Tile, int kCount>
__device__ __forceinline__ void multiply_3xtf32(float (&sums)[kCount], int box_row, int steps,
                                                TileRing<Tile>& ring) {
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

}  // namespace jaxkern::sm90
