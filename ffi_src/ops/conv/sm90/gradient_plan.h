// How the weights' gradient is divided among the multiprocessors.
//
// A slot is 64 inputs of one tap, and a tile is a few consecutive slots by some outputs. Slots are
// numbered by group of taps, then by box of inputs, then by tap. So a tile's slots share a few
// windows of the signal, each of one group and one box. The bias has one more slot, after the
// others.
//
// Time comes in chunks. A chunk may interleave a few steps of several clips, as `ShortLayout` does,
// so that short clips fill it.
#pragma once

#include "ops/conv/sm90/taps.h"
#include "ops/conv/sm90/tiles.h"

namespace jaxkern::sm90 {

// Each box is a slot. Large tiles load least, and small ones have fewer partial sums to add.
inline constexpr std::array<TileShape, 5> kGradientTiles{
    {{2, 192}, {4, 96}, {2, 128}, {2, 96}, {2, 64}}};

// The float32 products whose operands fit the registers that the sums leave.
constexpr int count_in_flight(TileShape tile) {
  return tile.boxes * tile.columns / 2 < 192 ? 4 : 2;
}

inline constexpr int kSliceLines = 16;  // the steps that one 16-bit product sums, or two in TF32
inline constexpr int kMostGradientStages = 8;
inline constexpr int kGradientActivators = kWarpgroupWarps - 1;  // the producer's spare warps
inline constexpr int kGradientHeaderBytes = 5120;  // for the barriers and the constant operands

// Tensor cores truncate as they accumulate, a bias that grows with the sum's length. So after this
// many steps a block adds its sums to a carry, with rounding, and starts again from zero.
inline constexpr int kSegmentSteps = 16384;

struct GradientPlan {
  int tile;
  Taps taps;
  int input_boxes, slots;  // without the bias's
  int down, across;        // tiles, for each phase of y

  int lines, clips;  // of a chunk, which fills a stage
  int window_lines;
  int cotangent_bytes, window_bytes;
  RingShape ring;

  int chunks_per_clip, chunks;
  int whole, rest, splits;  // tiles that one block sums; the others; the parts of each of those
  bool carries;

  JAXKERN_INLINE int parts() const { return whole + rest * splits; }
  JAXKERN_INLINE int steps() const { return lines / clips; }  // of each clip in a chunk
  int shared_bytes() const { return kGradientHeaderBytes + ring.bytes(); }
};

// The plan that should finish first, among those whose partial sums fit the workspace.
GradientPlan choose_gradient_plan(const WeightGradientArgs&, int multiprocessors);

}  // namespace jaxkern::sm90
