// A ring of shared-memory stages, which a producer fills by TMA and consumers drain. A kernel may
// have several.
#pragma once

#include "sm90/tma.cuh"

namespace jaxkern::sm90 {

// Apart from the stages, whose alignment would pad them.
template <int kMostStages>
struct RingBarriers {
  LoadBarrier full[kMostStages];                     // this block's bytes have landed
  cutlass::arch::ClusterBarrier empty[kMostStages];  // the whole cluster has read them

  // One thread calls this. `readers` counts the warps, over the whole cluster, that read a stage.
  __device__ __forceinline__ void init(int readers, int stages = kMostStages) {
    for (int stage = 0; stage < stages; ++stage) {
      full[stage].init(1);
      empty[stage].init(readers);
    }
    cutlass::arch::fence_barrier_init();
  }
};

// One thread's place in the ring. Stages whose size is known only at launch are of type char.
template <class Stage, int kMostStages>
struct Ring {
  Stage* stages;
  RingBarriers<kMostStages>& barriers;
  const unsigned cluster = 1;  // the blocks that fill each other's stages
  const int count = kMostStages, stride = 1;
  int index = 0;
  unsigned phase = 0;

  __device__ __forceinline__ Stage& stage() const { return stages[index * stride]; }

  __device__ __forceinline__ void advance() {
    if (++index == count) index = 0, phase ^= 1;
  }

  __device__ __forceinline__ void skip(unsigned steps) {
    phase ^= (index + steps) / count % 2;
    index = (index + steps) % count;
  }

  // For the producer: waits for the current stage to be free. Loads of `bytes` in all must follow.
  __device__ __forceinline__ LoadBarrier& reserve(unsigned bytes) const {
    barriers.empty[index].wait(phase ^ 1);
    barriers.full[index].arrive_and_expect_tx(bytes);
    return barriers.full[index];
  }

  // For a consumer: waits for the current stage to land, and returns its offset in bytes.
  __device__ __forceinline__ int acquire() const {
    barriers.full[index].wait(phase);
    return index * stride * sizeof(Stage);
  }

  // Tells each producer in the cluster that this warp has read the stage before the current one.
  __device__ __forceinline__ void release_previous() const {
    const unsigned lane = threadIdx.x % kWarp;
    barriers.empty[(index ? index : count) - 1].arrive(lane, lane < cluster);
  }
};

}  // namespace jaxkern::sm90
