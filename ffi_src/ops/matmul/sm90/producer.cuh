// The Hopper product's loads. One thread would take longer to start them than a small tile's
// products take, so three threads, in a warp each, share a step's boxes.
#pragma once

#include "ops/matmul/sm90/mainloop.cuh"

namespace jaxkern::sm90 {

// Producer 0 loads a, and says how many bytes a stage awaits. The others each load half of b, which
// in a gated tile is the value's or the gate's. In a cluster of two, each block loads half the
// lines of each box of b, into both blocks.
template <class T, class Tile>
class Producer {
 public:
  static constexpr int kCount = Tile::kBoxesAcross > 1 ? 3 : 2;

  __device__ __forceinline__ Producer(const Parameters& p, int index)
      : p_(p), is_a_(index == 0), is_right_(index == 2) {}

  __device__ __forceinline__ void load(Position tile, bool is_thin, TileRing<Tile>& ring) const {
    const int side = is_right_ && p_.out.gated(), first_box = is_right_ * kLeftBoxes;
    const CUtensorMap& map = is_a_ ? p_.a : p_.b[side];
    const int first = is_a_ ? tile.row : tile.column + (side ? 0 : first_box * kBox);
    const int entry = (is_a_ ? p_.a_batched : p_.b_batched) ? tile.entry : 0;
    const bool is_k_major = is_a_ ? !p_.a_transposed : p_.b_transposed;
    const int offset = is_a_ ? 0 : sizeof(Stage<Tile>::a) + first_box * kBoxBytes;
    const int pitch = (is_a_ ? Tile::kBoxesDown : Tile::kBoxesAcross) * kBoxBytes;
    // Even for a thin tile each producer loads a box, or it could fall a lap behind the ring.
    const int boxes = is_thin ? 2 : Tile::kBoxesAcross, left = is_thin ? 1 : kLeftBoxes;
    const int count = is_a_ ? kLoadsOfA : is_right_ ? boxes - left : left;
    const int width = is_a_ ? Tile::kRows / kLoadsOfA : kBox;
    const auto [rows, columns] = tiled_shape<Tile>(p_.out);
    const int end = is_a_ ? rows : columns;
    const unsigned bytes =
        Tile::kLines * boxes * kBoxBytes + sizeof(Stage<Tile>::a) / kBox * p_.a_lines;

    const bool multicasts = !is_a_ && p_.cluster > 1;
    const int first_line = multicasts ? cute::block_rank_in_cluster() * kBox / 2 : 0;

    int k = tile.split * p_.steps * Tile::kLines * kLineElements<T>;
#pragma unroll 1
    for (int step = 0; step < p_.steps; ++step, ring.advance()) {
      LoadBarrier& landed = ring.reserve();
      if (is_a_) landed.arrive_and_expect_tx(bytes);
      char* const stage = reinterpret_cast<char*>(&ring.stage()) + offset + first_line * kLineBytes;
#pragma unroll
      for (int line = 0; line < Tile::kLines; ++line, k += kLineElements<T>) {
#pragma unroll
        for (int i = 0; i < kMostLoads; ++i) {
          if (i > 0 && i >= count) break;
          // TMA is slow to make zeros, and a box past the end reaches no result.
          const int across = first + i * width < end ? first + i * width : 0;
          char* const to = stage + line * pitch + i * width * kLineBytes;
          const Corner from{is_k_major ? k : across, (is_k_major ? across : k) + first_line, entry};
          multicasts ? tma_multicast(map, landed, to, from, 2) : tma_load(map, landed, to, from);
        }
      }
    }
  }

 private:
  static constexpr int kLeftBoxes = (Tile::kBoxesAcross + 1) / 2;
  static constexpr int kLoadsOfA = Tile::kBoxesDown * (Tile::kIsSwapped ? 2 : 1);
  static constexpr int kMostLoads = std::max(kLoadsOfA, kLeftBoxes);

  const Parameters& p_;
  const bool is_a_, is_right_;
};

}  // namespace jaxkern::sm90
