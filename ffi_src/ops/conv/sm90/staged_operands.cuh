// The operands of a linear epilogue that have y's shape: a slope's primal, then the residuals. They
// follow the signal through its ring.
//
// A stage is one line of columns for all of a tile's rows. So they load while the last products
// run, as far ahead as the ring is deep, and need neither registers nor shared memory of their own.
// Prefetching them into the L2 cache any earlier gains nothing.
#pragma once

#include "ops/conv/conv.h"
#include "ops/conv/sm90/signal.cuh"
#include "ops/conv/sm90/tiles.h"
#include "sm90/epilogue.cuh"

namespace jaxkern::sm90 {

class StagedOperands {
 public:
  template <class T>
  static StagedOperands make(const ConvArgs& args, TileShape tile) {
    const Epilogue& out = args.out;
    StagedOperands staged{};
    if (!out.is_linear()) return staged;
    const auto append = [&](const Matrix& matrix) {
      staged.maps_[staged.count_++] =
          SignalMap::make<T>(matrix, out.batch, out.m, args.window.upsampling, kCopyLines);
    };
    if (args.slope.activation) append(args.slope.primal);
    staged.first_residual_ = staged.count_;
    for (int r = 0; r < out.residual_count; ++r) append(out.residuals[r]);
    staged.lines_across_ = ceil_div(std::min<int64_t>(out.n, tile.columns), kLineElements<T>);
    return staged;
  }

  // `reserve(is_primal, bytes)` readies the ring's current stage, and returns its barrier.
  template <class T, class Tile, class Ring, class Reserve>
  __device__ __forceinline__ void load(Ring& ring, int phase, Corner tile, Reserve reserve) const {
#pragma unroll 1
    for (int index = 0; index < count_; ++index) {
#pragma unroll 1
      for (int across = 0; across < lines_across_; ++across, ring.advance()) {
        LoadBarrier& landed = reserve(index < first_residual_, Tile::kRows * kLineBytes);
#pragma unroll
        for (int line = 0; line < Tile::kRows; line += kCopyLines) {
          maps_[index].load(
              landed, &ring.stage() + line * kLineBytes, phase,
              {tile.column + across * kLineElements<T>, tile.line + line, tile.entry});
        }
      }
    }
  }

  // `acquire()` waits for the ring's current stage, and returns its offset. By then the activators
  // have turned the primal into slopes.
  template <class T, class Tile, bool kMayHaveSlope, class Ring, class Acquire>
  __device__ __forceinline__ void apply(float (&sums)[Tile::kBoxes][Tile::kColumns / 2], Ring& ring,
                                        int consumer, Acquire acquire) const {
    if (kMayHaveSlope && first_residual_)
      combine<T, Tile>(sums, ring, consumer, acquire, std::multiplies{});
#pragma unroll 1
    for (int index = first_residual_; index < count_; ++index) {
      combine<T, Tile>(sums, ring, consumer, acquire, std::plus{});
    }
  }

 private:
  static constexpr int kCopyLines = kConsumers * kBox;

  // Replaces each sum with `f(sum, element)`, for the next operand in the ring.
  template <class T, class Tile, class Ring, class Acquire, class F>
  __device__ __forceinline__ void combine(float (&sums)[Tile::kBoxes][Tile::kColumns / 2],
                                          Ring& ring, int consumer, Acquire acquire, F f) const {
    const int first_warp = consumer * Tile::kBoxes * kWarpgroupWarps;
#pragma unroll
    for (int column = 0; column < Tile::kColumns; column += kLineElements<T>) {
      if (column >= lines_across_ * kLineElements<T>) break;
      Staging* const rows = reinterpret_cast<Staging*>(ring.stages + acquire()) + first_warp +
                            threadIdx.x / kWarp % kWarpgroupWarps;
#pragma unroll
      for (int box = 0; box < Tile::kBoxes; ++box) {
#pragma unroll
        for (int i = 0; i < kLineElements<T> / 16 && column + 16 * i < Tile::kColumns; ++i) {
          rows[box * kWarpgroupWarps].combine_sixteen<T>(i, sums[box] + column / 2 + 8 * i, f);
        }
      }
      cute::tma_store_fence();  // TMA's next load must not overtake those reads
      __syncwarp();
      ring.advance();
      ring.release_previous();
    }
  }

  SignalMap maps_[1 + Epilogue::kMostResiduals];
  int count_, first_residual_, lines_across_;
};

}  // namespace jaxkern::sm90
