// What the tiles of the convolution and of its weights' gradient have in common.
#pragma once

#include <algorithm>
#include <array>

#include "jaxkern/portable.h"
#include "sm90/box.h"

namespace jaxkern::sm90 {

inline constexpr int kConsumers = 2, kThreads = kWarpgroup * (1 + kConsumers);

// Each consumer sums `boxes` of 64 rows, by all the columns.
struct TileShape {
  int boxes, columns;

  constexpr int rows() const { return kConsumers * boxes * kBox; }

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
template <const auto& kTiles, size_t kIndex = 0, class F>
void dispatch_tile(size_t index, F&& f) {
  if constexpr (kIndex < kTiles.size()) {
    if (index > kIndex) return dispatch_tile<kTiles, kIndex + 1>(index, f);
    f.template operator()<StaticTile<kTiles[kIndex].boxes, kTiles[kIndex].columns>>();
  }
}

struct RingShape {
  int stages, stage_bytes;

  JAXKERN_INLINE int bytes() const { return stages * stage_bytes; }
};

}  // namespace jaxkern::sm90
