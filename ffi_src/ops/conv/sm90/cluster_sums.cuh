// Adds up a tile's sums across the blocks of a cluster, each of which finishes a share of its rows.
//
// A block lays its part of the sums out in its own shared memory, and copies each other block's
// share to that block. Parts are always added in the order of the blocks, so the bits never vary.
#pragma once

#include <cute/arch/cluster_sm90.hpp>

#include "ops/conv/sm90/short_plan.h"
#include "sm90/epilogue.cuh"

namespace jaxkern::sm90 {

// It is for the consumers' threads. The others only pass the cluster's two barriers, by the static
// functions: compute-sanitizer holds a thread at a barrier until every thread has arrived.
class ClusterSums {
 public:
  using Eight = Vector<float, 8>;

  // `own` has room for the tile, and `received` for a share from each other block.
  __device__ __forceinline__ ClusterSums(float* own, float* received, LoadBarrier& landed,
                                         int split, int splits, int share, int rows, int columns)
      : own_(own),
        received_(received),
        landed_(landed),
        split_(split),
        splits_(splits),
        share_(share),
        rows_(rows),
        pitch_(sums_pitch(columns)) {}

  __device__ __forceinline__ int first_row() const { return split_ * share_; }
  __device__ __forceinline__ int count_rows(int split) const {
    return max(min(share_, rows_ - split * share_), 0);
  }

  // For every thread: tells the other blocks that this one's barrier is ready for their copies.
  __device__ __forceinline__ static void announce(int splits) {
    if (splits > 1) cute::cluster_arrive_relaxed();
  }

  // For a warp that is no consumer's, once its own work is done.
  __device__ __forceinline__ static void stand_by(int splits) {
    __syncwarp();
    if (splits == 1) return;
    cute::cluster_wait();
    cute::cluster_arrive_relaxed();
    cute::cluster_wait();
  }

  // Before the main loop.
  __device__ __forceinline__ void open() const {
    if (splits_ > 1 && threadIdx.x == kWarpgroup)
      landed_.arrive_and_expect_tx((splits_ - 1) * count_bytes(split_));
    __syncwarp();
  }

  // A consumer's sums, whose first row is the tile's number `row`. They replace the rings.
  template <int kBoxes, int kCount>
  __device__ __forceinline__ void publish(const float (&sums)[kBoxes][kCount], int row) const {
    const int lane = threadIdx.x % kWarp;
    row += threadIdx.x / kWarp % kWarpgroupWarps * kWarpRows + lane / 4;
    sync_consumers();
#pragma unroll
    for (int i = 0; i < 2 * kBoxes; ++i) {
      const int own = row + i / 2 * kBox + i % 2 * 8;
      if (own >= rows_) break;
      auto* const pairs = reinterpret_cast<float2*>(own_ + own * sums_pitch(2 * kCount)) + lane % 4;
#pragma unroll
      for (int j = 0; j < kCount; j += 4) {
        pairs[j] = {sums[i / 2][j + i % 2 * 2], sums[i / 2][j + i % 2 * 2 + 1]};
      }
    }
    __syncwarp();
  }

  // Returns when all the parts of this block's share are here.
  __device__ __forceinline__ void exchange() const {
    if (splits_ == 1) return sync_consumers();
    cute::tma_store_fence();
    cute::cluster_wait();
    sync_consumers();
    const int to = warp_index() - kWarpgroupWarps;
    if (to < splits_ && to != split_ && count_rows(to) && cute::elect_one_sync()) {
      bulk_send(to, landed_, received_ + (split_ - (split_ > to)) * share_ * pitch_,
                own_ + to * share_ * pitch_, count_bytes(to));
    }
    landed_.wait(0);
    __syncwarp();
    cute::cluster_arrive_relaxed();
  }

  // Eight columns of some rows of this block's share. Those that are negative give zeros.
  template <int kRows>
  __device__ __forceinline__ void add(const int (&rows)[kRows], int column,
                                      Eight (&sums)[kRows]) const {
#pragma unroll
    for (Eight& row : sums) row = {};
#pragma unroll 1
    for (int split = 0; split < splits_; ++split) {
      const float* const part = split == split_
                                    ? own_ + first_row() * pitch_
                                    : received_ + (split - (split > split_)) * share_ * pitch_;
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        if (rows[i] < 0) continue;
        const Eight loaded = Eight::load(part + rows[i] * pitch_ + column);
#pragma unroll
        for (int j = 0; j < 8; ++j) sums[i][j] += loaded[j];
      }
    }
  }

  // A block's sums must outlive the copies that read them.
  __device__ __forceinline__ void close() const {
    __syncwarp();
    if (splits_ > 1) cute::cluster_wait();
  }

 private:
  __device__ __forceinline__ int count_bytes(int split) const {
    return count_rows(split) * pitch_ * sizeof(float);
  }

  __device__ __forceinline__ static void sync_consumers() {
    cutlass::arch::NamedBarrier::sync(kConsumers * kWarpgroup, 0);
  }

  // `to` and `landed` are places in this block's shared memory, and stand for those in the other's.
  __device__ __forceinline__ static void bulk_send(int block, LoadBarrier& landed, void* to,
                                                   const void* from, int bytes) {
    const auto remote = [&](void* place) {
      return cute::set_block_rank(cute::cast_smem_ptr_to_uint(place), block);
    };
    asm volatile(
        "cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes [%0], [%1], %2, "
        "[%3];" ::"r"(remote(to)),
        "r"(cute::cast_smem_ptr_to_uint(from)), "r"(bytes), "r"(remote(&landed))
        : "memory");
  }

  float *const own_, *const received_;
  LoadBarrier& landed_;
  const int split_, splits_, share_, rows_, pitch_;
};

}  // namespace jaxkern::sm90
