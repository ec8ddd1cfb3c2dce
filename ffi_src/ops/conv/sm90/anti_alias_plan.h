// How the anti-aliased Snake's convolution lays its tiles and weights out in shared memory.
//
// A raw tile is a copy of x's memory. An activated one is a plane for each 16 bytes of inputs, in
// which the steps follow one another. So a wgmma may start at any step, and no channel is padded to
// fill a line.
#pragma once

#include "ops/conv/sm90/kernels.h"
#include "ops/conv/sm90/tiles.h"

namespace jaxkern::sm90 {

struct AntiAliasPlan {
  // Twelve warps divide evenly among 24, 32, 48, 64 or 96 channels.
  static constexpr int kConsumers = 3, kActivators = 12;
  static constexpr int kMostTiles = 2, kMostWeightStages = 8, kHeaderBytes = 3968;
  static constexpr int kRoundSlices = PackedWeights::kRoundChunks / 2;

  int tile_boxes;  // the most in a tile. Several for each consumer need resident weights.
  int lead;        // the activated steps before a tile's first, in whole blocks of 8
  int halo_blocks;
  int planes, plane_bytes;
  int slices, stage_slices;
  RingShape raw, activated, weights;
  DescriptorOffset slice_offsets[kAntiAliasSlices];  // where each finds its two chunks of a tile

  AntiAliasPlan() = default;
  explicit AntiAliasPlan(const AntiAliasConvArgs&);

  JAXKERN_INLINE bool is_resident() const { return stage_slices == slices; }
  int shared_bytes() const {
    return kHeaderBytes + weights.bytes() + raw.bytes() + activated.bytes();
  }

 private:
  void size_tiles(const AntiAliasConvArgs&, int boxes, int raw_count, int activated_count);
  bool fit_resident(const AntiAliasConvArgs&);
  bool fit_ring(const AntiAliasConvArgs&, int least_bytes);
  void locate_slices(const Window&);
};

// How many blocks each layer of a launch gets, so that all finish together.
std::array<int, kMostMembers> share_blocks(std::span<const AntiAliasConvArgs>, int multiprocessors);

}  // namespace jaxkern::sm90
