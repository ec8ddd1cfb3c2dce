// How the anti-aliased Snake cuts [outer, time, inner] into tiles, one for each block.
#pragma once

#include <algorithm>

#include "jaxkern/cuda/staging.cuh"
#include "jaxkern/divisor.h"
#include "jaxkern/pass.h"
#include "jaxkern/platform.h"

namespace jaxkern {

// A tile is `entries` × `segments` × `width` threads, each with `segment` steps of one row. It has
// several outer entries only if it has all of each, so that it is contiguous in memory.
struct SnakeTiling {
  // Small blocks keep many on a multiprocessor, so some always compute while others copy.
  static constexpr int kTargetThreads = 128;
  static constexpr int kWholeWidth = 128;  // more channels than this are cut into slices
  static constexpr int kMaxThreads = 2 * kWholeWidth;

  static constexpr int kSegmentUnit = 3;  // every segment is a multiple

  int segment, width, segments, entries;
  Divisor<uint32_t> slices, chunks;  // tiles across the inner axis and along time
  int64_t tiles;

  // Longer segments repeat less of their neighbours' work. Shorter ones leave room for more blocks,
  // which matters to float32 on narrow signals. These are the fastest on an H100: they spread over
  // the banks, and cover a power of two with few idle lanes.
  static int choose_segment(Rows rows, Pass pass, int element_bytes) {
    if (pass != Pass::kForward) return element_bytes == 2 ? 66 : 33;
    // The longest needs a row for each warp. Shorter rows would collide in the banks.
    if (element_bytes == 2) return rows.inner == 1 && rows.length >= kWarp * 128 ? 129 : 66;
    return rows.inner == 1 ? 66 : rows.inner > kWholeWidth ? 51 : 33;
  }

  SnakeTiling(Rows rows, Pass pass, int element_bytes)
      : segment(choose_segment(rows, pass, element_bytes)) {
    const int64_t across = rows.inner <= kWholeWidth ? 1 : ceil_div(rows.inner, Patch::kMaxWidth);
    width = across == 1 ? rows.inner : round_up(ceil_div(rows.inner, across), 8);
    slices = Divisor<uint32_t>(ceil_div(rows.inner, width));

    // Two segments or more make a chunk at least SnakeArgs::kLeastChunkBytes of each row.
    const int most = std::max(kTargetThreads / width, 2);
    const int64_t per_row = std::max<int64_t>(ceil_div(rows.length, segment), 1);
    const int64_t along = ceil_div(per_row, most);
    const int even = ceil_div(per_row, along);
    chunks = Divisor<uint32_t>(along);
    segments = along == 1 ? even : std::min(most, round_up(even * width, kWarp) / width);

    const int fit = std::clamp(kTargetThreads / (width * segments), 1, 64);  // blockDim.z's limit
    entries = across == 1 && along == 1 ? fit : 1;
    tiles = ceil_div(rows.outer, entries) * along * slices.value();
  }
};

}  // namespace jaxkern
