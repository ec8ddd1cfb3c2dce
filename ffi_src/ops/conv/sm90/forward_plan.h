// The convolution's tiles, and how one is chosen and laid out in shared memory.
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

// The warps that work on the stages as they land: the two that the producer has to spare, and one
// more warpgroup if the sums leave registers for it. An epilogue that is not linear takes more
// registers, so its largest tiles have no activators. Nor do those apply a scale or lengths.
constexpr int count_activators(TileShape tile, bool is_linear) {
  const int sums = tile.boxes * tile.columns / 2;  // of each thread
  if (is_linear) return sums < 192 ? 2 + kWarpgroupWarps : 2;
  return sums <= 128 ? 2 + kWarpgroupWarps : 0;
}

inline constexpr int kMostSignalStages = 8, kMostWeightStages = 32;
inline constexpr int kStagings = 2;        // stores that a warp may have in flight
inline constexpr int kHeaderBytes = 3072;  // for the barriers and the biases

struct ForwardPlan {
  int tile;
  Taps taps;
  int signal_boxes, signal_box_lines;  // the copies that fill a stage
  int weight_box_lines;
  RingShape signal, weights;
  int stagings;   // for each consumer warp
  bool resident;  // whether the ring holds all the weights, which are then loaded once

  int shared_bytes() const;
};

// With that tile, or with the one that should finish first.
ForwardPlan plan_forward(const ConvArgs&, int tile);
ForwardPlan choose_forward_plan(const ConvArgs&, int multiprocessors);

}  // namespace jaxkern::sm90
