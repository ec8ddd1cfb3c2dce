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
  Schedule schedule, edge;  // of the whole tiles, and of any thin ones after them
  int tiles, edge_column;   // their count together, and where the thin ones start
  int steps;
  unsigned cluster;  // as in `Plan`
  int a_lines;       // that TMA fills in a box. The others belong to no row of the result.
  bool a_transposed, b_transposed, a_batched, b_batched;
  Epilogue out;
};

// One step along the sum: some lines of each row and column.
template <class Tile>
struct Stage {
  Box a[Tile::kLines][Tile::kBoxesDown], b[Tile::kLines][Tile::kBoxesAcross];
};

template <class Tile>
using TileRing = Ring<Stage<Tile>, Tile::kStages>;

// Calls `f.template operator()<kA, kB>()` for the way that the operands lie.
template <class T, class F>
__device__ __forceinline__ void dispatch_order(const Parameters& p, F f) {
  if constexpr (!Element<T>::kMayBeMnMajor) {
    f.template operator()<Major::K, Major::K>();
  } else if (p.a_transposed) {
    p.b_transposed ? f.template operator()<Major::MN, Major::K>()
                   : f.template operator()<Major::MN, Major::MN>();
  } else {
    p.b_transposed ? f.template operator()<Major::K, Major::K>()
                   : f.template operator()<Major::K, Major::MN>();
  }
}

// A consumer warpgroup's part of one tile. One step's products stay in flight while the next start,
// and during `meanwhile(is_last_step)`. That follows the last step, and any step if `is_busy()`.
// A thin tile gets the sums of its first box alone.
template <class T, class Tile, int kCount, class F, class G>
__device__ __forceinline__ void multiply_tile(const Parameters& p, float (&sums)[kCount],
                                              int box_row, bool is_thin, TileRing<Tile>& ring,
                                              F is_busy, G meanwhile) {
  const auto place = [](const Box& box) {  // the shuffle keeps it from being worked out each step
    return __shfl_sync(kWholeWarp, Descriptor<Major::K>(&box).place(), 0);
  };
  const uint32_t a = place(ring.stages->a[0][box_row]), b = place(ring.stages->b[0][0]);
  fence(sums);
  int step = 0;
  do {
    const int stop = is_busy() ? step + 1 : p.steps;
    const auto multiply = [&]<Major kA, Major kB>(auto& sums) {
#pragma unroll 1
      do {
        const uint32_t stage = unsigned(ring.acquire()) / kChunkBytes;
        cute::warpgroup_arrive();
#pragma unroll
        for (int line = 0; line < Tile::kLines; ++line) {
          const uint32_t boxes = line * kBoxBytes / kChunkBytes;
          wgmma<T>(sums, Descriptor<kA>::at(a + stage + boxes * Tile::kBoxesDown),
                   Descriptor<kB>::at(b + stage + boxes * Tile::kBoxesAcross),
                   line > 0 || step > 0);
        }
        cute::warpgroup_commit_batch();
        cute::warpgroup_wait<1>();
        if (step > 0) ring.release_previous();
        ring.advance();
      } while (++step < stop);
    };
    dispatch_order<T>(p, [&]<Major kA, Major kB>() {
      if (Tile::kMayBeThin && is_thin) {
        multiply.template operator()<kA, kB>(reinterpret_cast<float (&)[kBoxValues]>(sums));
      } else {
        multiply.template operator()<kA, kB>(sums);
      }
    });
    meanwhile(step == p.steps);
  } while (step < p.steps);
  cute::warpgroup_wait<0>();
  fence(sums);
  ring.release_previous();
}

// The same by 3xTF32: high × high + (high × low + low × high).
//
// Tensor cores truncate as they accumulate, a bias that grows with the sum's length. So the
// leading product starts from zero every 16 terms and is added with rounding, while they run the
// two corrections. Those are too small for their truncation to matter.
template <class Tile, int kCount>
__device__ __forceinline__ void multiply_3xtf32(float (&sums)[kCount], int box_row, int steps,
                                                TileRing<Tile>& ring) {
  constexpr int kSlices = kLineBytes / kSliceBytes / 2;  // half a step
  const Stage<Tile>& first = *ring.stages;
  const Descriptor<Major::K> a_high(&first.a[0][box_row]), a_low(&first.a[1][box_row]);
  const Descriptor<Major::K> b_high(first.b[0]), b_low(first.b[1]);
  float leading[kCount], corrections[kCount];
#pragma unroll
  for (float& sum : sums) sum = 0;
  fence(corrections);
  int at = ring.acquire();
#pragma unroll 1  // or ptxas takes a second set of registers for `leading`, and spills
  for (int half = 0; half < 2 * steps; ++half) {
    fence(leading);
    cute::warpgroup_arrive();
    wgmma<float, kSlices>(leading, a_high + at, b_high + at, false);
    cute::warpgroup_commit_batch();
    wgmma<float, kSlices>(corrections, a_high + at, b_low + at, half > 0);
    wgmma<float, kSlices>(corrections, a_low + at, b_high + at, true);
    cute::warpgroup_commit_batch();
    // The additions alone must fit behind the corrections, so the next stage is awaited first.
    at += kSlices * kSliceBytes;
    if (half % 2) {
      ring.advance();
      if (half + 1 < 2 * steps) at = ring.acquire();
    }
    cute::warpgroup_wait<1>();
    fence(leading);
    if (half > 0 && half % 2 == 0) ring.release_previous();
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
