// The residuals of a convolution with no activation, which follow the signal through its ring.
//
// A stage is one line of columns for all of a tile's rows. So they load while the last products
// run, as far ahead as the ring is deep, and need neither registers nor shared memory of their own.
// Prefetching them into the L2 cache any earlier gains nothing.
#pragma once

#include "ops/conv/sm90/tiles.h"
#include "sm90/epilogue.cuh"

namespace jaxkern::sm90 {

class StagedResiduals {
 public:
  // Each row of y has several `parts`, side by side.
  template <class T>
  static StagedResiduals make(const Epilogue& out, int parts, TileShape tile) {
    StagedResiduals residuals{};
    residuals.count_ = out.is_linear() ? out.residual_count : 0;
    residuals.lines_across_ = ceil_div(std::min<int64_t>(out.n, tile.columns), kLineElements<T>);
    for (int r = 0; r < residuals.count_; ++r) {
      residuals.maps_[r] =
          make_tensor_map<T>(out.residuals[r], out.batch, out.m, parts * out.n, kCopyLines);
    }
    return residuals;
  }

  __device__ __forceinline__ int count_stages() const { return count_ * lines_across_; }

  template <class T, class Tile, class Ring>
  __device__ __forceinline__ void load(Ring& ring, Corner tile) const {
#pragma unroll 1
    for (int r = 0; r < count_; ++r) {
#pragma unroll 1
      for (int across = 0; across < lines_across_; ++across, ring.advance()) {
        LoadBarrier& landed = ring.reserve(Tile::kRows * kLineBytes);
#pragma unroll
        for (int line = 0; line < Tile::kRows; line += kCopyLines) {
          tma_load(maps_[r], landed, &ring.stage() + line * kLineBytes,
                   {tile.column + across * kLineElements<T>, tile.line + line, tile.entry});
        }
      }
    }
  }

  // `acquire()` waits for the ring's current stage, and returns its offset.
  template <class T, class Tile, class Ring, class Acquire>
  __device__ __forceinline__ void add(float (&sums)[Tile::kBoxes][Tile::kColumns / 2], Ring& ring,
                                      int consumer, Acquire acquire) const {
    const int first_warp = consumer * Tile::kBoxes * kWarpgroupWarps;
#pragma unroll 1
    for (int r = 0; r < count_; ++r) {
#pragma unroll
      for (int column = 0; column < Tile::kColumns; column += kLineElements<T>) {
        if (column >= lines_across_ * kLineElements<T>) break;
        Staging* const rows = reinterpret_cast<Staging*>(ring.stages + acquire()) + first_warp +
                              threadIdx.x / kWarp % kWarpgroupWarps;
#pragma unroll
        for (int box = 0; box < Tile::kBoxes; ++box) {
#pragma unroll
          for (int i = 0; i < kLineElements<T> / 16 && column + 16 * i < Tile::kColumns; ++i) {
            rows[box * kWarpgroupWarps].add_sixteen<T>(i, sums[box] + column / 2 + 8 * i);
          }
        }
        cute::tma_store_fence();  // TMA's next load must not overtake those reads
        __syncwarp();
        ring.advance();
        ring.release_previous();
      }
    }
  }

 private:
  static constexpr int kCopyLines = kConsumers * kBox;

  CUtensorMap maps_[Epilogue::kMostResiduals];
  int count_, lines_across_;
};

}  // namespace jaxkern::sm90
