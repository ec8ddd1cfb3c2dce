// What the tiles of the convolution and of its weights' gradient have in common.
#pragma once

#include <algorithm>
#include <array>

#include "ops/conv/conv.h"
#include "sm90/box.h"

namespace jaxkern::sm90 {

inline constexpr int kConsumers = 2, kThreads = kWarpgroup * (1 + kConsumers);
inline constexpr int kLoaders = 2;  // warps of a convolution: for the signal, and for the weights

inline constexpr double kLoadedByteCycles = 1.0 / 44;  // from the L2 cache, measured on an H100

inline int element_bytes(const Convolution& c) { return c.dtype == DType::kFloat32 ? 4 : 2; }

// The pieces of a group's inputs that each fill a line.
inline int64_t count_chunks(const Convolution& c) {
  return ceil_div(c.group_inputs() * element_bytes(c), kLineBytes);
}

// Each consumer sums `boxes` of 64 rows, by all the columns.
struct TileShape {
  int boxes, columns;

  constexpr int rows() const { return kConsumers * boxes * kBox; }

  // All of a tile's outputs must read the same inputs.
  bool fits_groups(const Convolution& c) const {
    return c.groups == 1 || c.group_outputs() % columns == 0;
  }

  // The cycles of one slice of all its products. A narrow wgmma waits for shared memory.
  double slice_cycles() const {
    return kConsumers * boxes * std::max(columns / 2, 24 + columns / 4);
  }
};

template <int kBoxes_, int kColumns_>
struct StaticTile {
  static constexpr int kBoxes = kBoxes_, kColumns = kColumns_;
  static constexpr int kRows = TileShape{kBoxes, kColumns}.rows();
};

// Calls `f.template operator()<Tile>()` for the tile with that index.
JAXKERN_CALLS_ANY
template <const auto& kTiles, size_t kIndex = 0, class F>
JAXKERN_INLINE void dispatch_tile(size_t index, F&& f) {
  if constexpr (kIndex < kTiles.size()) {
    if (index > kIndex) return dispatch_tile<kTiles, kIndex + 1>(index, f);
    f.template operator()<StaticTile<kTiles[kIndex].boxes, kTiles[kIndex].columns>>();
  }
}

// The warps that work on the stages as they land: the two that the producer has to spare, and one
// more warpgroup if the sums leave registers for it. An epilogue that is not linear takes more
// registers, so its largest tiles have no activators. Nor do those apply a scale or lengths.
constexpr int count_activators(TileShape tile, bool is_linear = true) {
  const int sums = tile.boxes * tile.columns / 2;  // of each thread
  if (is_linear) return sums < 192 ? 2 + kWarpgroupWarps : 2;
  return sums <= 128 ? 2 + kWarpgroupWarps : 0;
}

constexpr int count_block_threads(int activators) {
  return kThreads + (activators > 2) * kWarpgroup;
}

// Whether activators have a fast form of it. A smaller slope has no 16-bit parts.
JAXKERN_INLINE bool is_rectifier(const Activation& activation) {
  const float slope = activation.negative_slope;
  return activation == Activation::kRelu ||
         (activation == Activation::kLeakyRelu && 0x1p-10f <= slope && slope <= 1);
}

// The cycles for each line, when so many activators share the work. Measured on an H200.
inline double activating_cycles(const Activation& activation, int activators) {
  return (!activation ? 0 : is_rectifier(activation) ? 18.0 : 90.0) / activators;
}

inline double activating_cycles(const Prologue& in, int activators) {
  return in.snake.alpha ? 45.0 / activators : activating_cycles(in.activation, activators);
}

// Activators work beside the products, but take some of shared memory's bandwidth from them.
inline double with_activators(double cycles, double lines, double cycles_for_each) {
  constexpr double kSharedCycles = 1.5;  // to read and write a line, less what products leave idle
  return std::max(cycles + (cycles_for_each > 0) * kSharedCycles * lines, cycles_for_each * lines);
}

struct RingShape {
  int stages, stage_bytes;

  JAXKERN_INLINE int bytes() const { return stages * stage_bytes; }
};

}  // namespace jaxkern::sm90
