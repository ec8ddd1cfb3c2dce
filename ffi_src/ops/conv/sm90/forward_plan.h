// The tiles of a convolution on long clips, and how one is chosen and laid out in shared memory.
#pragma once

#include "ops/conv/sm90/taps.h"
#include "ops/conv/sm90/tiles.h"

namespace jaxkern::sm90 {

// Rows are steps, and columns are outputs. Tall tiles fetch the weights less often, wide ones the
// signal, and small ones fill the GPU with a short clip.
inline constexpr std::array<TileShape, 10> kForwardTiles{{{2, 192},
                                                          {2, 128},
                                                          {1, 192},
                                                          {1, 128},
                                                          {3, 96},
                                                          {2, 96},
                                                          {2, 64},
                                                          {1, 64},
                                                          {2, 32},
                                                          {3, 128}}};

inline constexpr int kMostSignalStages = 8, kMostWeightStages = 32;
inline constexpr int kStagings = 2;        // stores that a warp may have in flight
inline constexpr int kHeaderBytes = 3072;  // for the barriers and the biases

struct ForwardPlan {
  int tile, rows, columns;
  Taps taps;
  int signal_boxes, signal_box_lines;  // the copies that fill a stage
  int weight_box_lines, tap_bytes;
  RingShape signal, weights;
  int stagings;     // for each consumer warp
  int other_bytes;  // of shared memory, after those
  bool resident;    // whether the ring holds all the weights, which are then loaded once

  int shared_bytes() const;
};

// With rings of two stages, for a tile of that size.
ForwardPlan lay_out(const ConvArgs&, int rows, int columns);

// Keeps the weights resident if it `may` and they fit, and gives the rings what is left.
void fill_shared_memory(const ConvArgs&, ForwardPlan&, bool may_be_resident);

// With that tile, or with the one that should finish first.
ForwardPlan plan_forward(const ConvArgs&, int tile);
ForwardPlan choose_forward_plan(const ConvArgs&, int multiprocessors);

int64_t count_tiles(const ConvArgs&, TileShape);

// In a multiprocessor's cycles.
double estimate_time(const ConvArgs&, const ForwardPlan&, int multiprocessors);

void launch_plan(Executor, const ConvArgs&, const ForwardPlan&);

}  // namespace jaxkern::sm90
