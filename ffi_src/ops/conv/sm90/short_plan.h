// How a convolution of short clips is cut into tiles, and each tile's sum among a cluster's blocks.
#pragma once

#include "ops/conv/sm90/taps.h"
#include "ops/conv/sm90/tiles.h"

namespace jaxkern::sm90 {

// Large tiles load least. Small ones need fewer splits, whose sums must cross the cluster.
inline constexpr std::array<TileShape, 5> kShortTiles{
    {{1, 64}, {1, 128}, {1, 192}, {2, 128}, {2, 192}}};

inline constexpr int kMostSplits = 8;  // the largest cluster that every Hopper chip has
inline constexpr int kMostShortStages = 16, kShortHeaderBytes = 4096;

// Between rows of a tile's sums in shared memory, in floats. The 8 spreads them over the banks.
constexpr int sums_pitch(int columns) { return columns + 8; }

// One layer's tiles. Each has `steps` lines of y, from each of `clips` clips. They are interleaved,
// so that row r is step r / clips of clip r % clips. A tap then shifts all the rows alike, by its
// offset times `clips`, and the padding takes up no rows.
struct ShortLayout {
  Taps taps;
  int clips, steps;
  int step_tiles, clip_tiles, column_tiles;  // the last for each phase of y
  int signal_boxes, box_steps;               // the copies that fill a stage
  RingShape signal, weights;

  JAXKERN_INLINE int rows() const { return clips * steps; }
  JAXKERN_INLINE int loaded_lines() const { return signal_boxes * box_steps * clips; }
  int64_t tiles() const { return int64_t{step_tiles} * clip_tiles * column_tiles * taps.y_phases; }
};

// One launch, for one or more layers.
struct ShortPlan {
  int tile, splits;
  std::array<ShortLayout, kMostMembers> layouts;

  // A block's own sums take the rings' place when the products are done. Those that it receives
  // follow them.
  int ring_bytes() const;
  int received_bytes() const;
  int shared_bytes() const { return kShortHeaderBytes + ring_bytes() + received_bytes(); }
};

// The plan that should finish first. The layers come longest first, as their blocks will start.
ShortPlan choose_short_plan(std::span<const ConvArgs>, int multiprocessors);

// In a multiprocessor's cycles, beyond the time of a launch for long clips that has nothing to do.
double estimate_time(std::span<const ConvArgs>, const ShortPlan&, int multiprocessors);

void launch_plan(Executor, std::span<const ConvArgs>, const ShortPlan&);

}  // namespace jaxkern::sm90
