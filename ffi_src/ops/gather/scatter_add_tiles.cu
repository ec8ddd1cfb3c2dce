// Scatter-add of single elements, where each outer index has few enough of them for one warp.
//
// A warp owns a tile of the table, as floats in shared memory, and goes through every update that
// could land there, 32 at a time and in order. Lanes that hit the same element find each other by
// ballots, and the first of them adds their sum. No atomics and no sorting; the ballots bound it.
#include <algorithm>

#include "jaxkern/cuda/launch.cuh"
#include "jaxkern/vector.h"
#include "ops/gather/scatter_add.cuh"

namespace jaxkern {
namespace {

constexpr int kTileBits = 12,
              kTile = 1 << kTileBits;  // ops/gather/primitives.py chooses this path by it
constexpr int kBatch = 8;         // loads in flight for each lane, twice over while it prefetches
constexpr int kSmallTile = 1024;  // elements that short slabs are grouped into

// A slab is one outer index. A tile is some whole slabs of the table, or a part of one.
struct Tiling {
  int slabs;
  int64_t table_slab;
  Divisor<uint32_t> parts, pick_slab, inner;
};

// The lanes that agree with this one on a bit of `key`. The compiler's own code for it is twice as
// long.
__device__ __forceinline__ unsigned lanes_alike(int key, int bit) {
  unsigned lanes;
  asm volatile(
      "{ .reg .pred set;"
      "  and.b32 %0, %1, %2;"
      "  setp.ne.u32 set, %0, 0;"
      "  vote.sync.ballot.b32 %0, set, 0xffffffff;"
      "  @!set not.b32 %0, %0; }"
      : "=&r"(lanes)
      : "r"(key), "r"(bit));
  return lanes;
}

// The lanes that hold the same key as this one, among those that are `valid`.
__device__ __forceinline__ unsigned lanes_with(int key, bool valid) {
  unsigned same = __ballot_sync(kWholeWarp, valid);
#pragma unroll
  for (int bit = 0; bit < kTileBits; ++bit) same &= lanes_alike(key, 1 << bit);
  return valid ? same : 0;
}

template <class T, class I>
__global__ void __launch_bounds__(kWarp)
    tile_kernel(const __grid_constant__ GatherArgs args, const __grid_constant__ Tiling tiling) {
  extern __shared__ float4 shared[];
  float* const sums = reinterpret_cast<float*>(shared);
  const int lane = threadIdx.x;
  const auto [group, part] = tiling.parts.divide(blockIdx.x);
  const int64_t slab = int64_t{group} * tiling.slabs, start = int64_t{part} * kTile;
  const int slabs = std::min<int64_t>(args.table_rows.outer - slab, tiling.slabs);
  const int size = std::min<int64_t>(slabs * tiling.table_slab - start, kTile);
  const int count = slabs * args.pick_rows.length * args.pick_rows.inner;
  const I* const indices =
      static_cast<const I*>(args.indices.data) + slab * tiling.pick_slab.value();
  const T* const updates = static_cast<const T*>(args.picks) + slab * tiling.pick_slab.value();

  I next_index[kBatch] = {};
  T next_update[kBatch] = {};
  const auto prefetch = [&](int first) {
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int at = first + i * kWarp + lane;
      if (at < count) next_index[i] = indices[at], next_update[i] = updates[at];
    }
  };
  prefetch(0);
  for (int i = lane; 4 * i < size; i += kWarp) shared[i] = {};

  // Whether an index in [0, size) is its own key, which saves the usual case the 64-bit arithmetic.
  const bool is_one_row = tiling.slabs == 1 && tiling.inner.value() == 1 && start == 0;
  for (int first = 0; first < count; first += kBatch * kWarp) {
    int key[kBatch];
    float update[kBatch];
    bool plain = is_one_row;
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      key[i] = next_index[i], update[i] = float(next_update[i]);
      plain &= next_index[i] < unsigned(size);
    }
    if (!plain) {
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int at = first + i * kWarp + lane;
        const int64_t position = args.indices.resolve(next_index[i]);
        const int64_t element = tiling.pick_slab.divide(at).quotient * tiling.table_slab +
                                position * tiling.inner.value() +
                                tiling.inner.divide(at).remainder - start;
        key[i] = position >= 0 && uint64_t(element) < kTile ? element : -1;
      }
    }
    prefetch(first + kBatch * kWarp);
    unsigned peers[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i)
      peers[i] = lanes_with(key[i], key[i] >= 0 && first + i * kWarp + lane < count);
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const bool leads = (peers[i] & -peers[i]) == 1u << lane;
      float total = update[i];
      for (unsigned rest = leads ? peers[i] & peers[i] - 1 : 0; __any_sync(kWholeWarp, rest);
           rest &= rest - 1) {
        const float other = __shfl_sync(kWholeWarp, update[i], __ffs(rest) - 1);
        if (rest) total += other;
      }
      __syncwarp();
      if (leads) sums[key[i]] += total;
    }
  }
  __syncwarp();

  using Four = Vector<T, 4>;
  T* const table = static_cast<T*>(args.table) + slab * tiling.table_slab + start;
  const int vectors = reinterpret_cast<uintptr_t>(table) % sizeof(Four) == 0 ? size / 4 : 0;
  for (int i = lane; i < vectors; i += kWarp) {
    const float4 sum = shared[i];
    Four{T(sum.x), T(sum.y), T(sum.z), T(sum.w)}.store(table + 4 * i);
  }
  for (int i = 4 * vectors + lane; i < size; i += kWarp) table[i] = T(sums[i]);
}

}  // namespace

void scatter_add_in_tiles(Executor stream, const GatherArgs& args) {
  require(!args.broadcasts, "broadcasting needs a workspace");
  const int64_t table_slab = args.table_rows.length * args.table_rows.inner;
  const int64_t pick_slab = std::max<int64_t>(args.pick_rows.length * args.pick_rows.inner, 1);
  require(pick_slab < 1 << 30, "so many updates need a workspace");
  const int slabs = std::max<int64_t>(kSmallTile / std::max(table_slab, pick_slab), 1);
  const Tiling tiling{slabs, table_slab, Divisor<uint32_t>(ceil_div(table_slab, kTile)),
                      Divisor<uint32_t>(pick_slab), Divisor<uint32_t>(args.table_rows.inner)};
  const Grid grid{ceil_div(args.table_rows.outer, slabs) * tiling.parts.value(), kWarp,
                  round_up(std::min<int64_t>(slabs * table_slab, kTile), 4) * sizeof(float)};
  dispatch_float(args.dtype, [&]<class T>() {
    launch(args.indices.is_wide ? tile_kernel<T, uint64_t> : tile_kernel<T, uint32_t>, grid, stream,
           args, tiling);
  });
}

void scatter_add(Executor stream, const GatherArgs& args, Workspace workspace) {
  if (args.table_lines() == 0) return;
  workspace.exists() ? scatter_add_by_sorting(stream, args, workspace)
                     : scatter_add_in_tiles(stream, args);
}

}  // namespace jaxkern
