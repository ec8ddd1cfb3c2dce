// A ring of shared-memory stages, which a producer fills by TMA and consumers drain. A kernel may
// have several.
#pragma once

#include "sm90/tma.cuh"

namespace jaxkern::sm90 {

// Apart from the stages, whose alignment would pad them.
template <int kMostStages>
struct RingBarriers {
  LoadBarrier full[kMostStages];                     // the bytes have landed
  cutlass::arch::ClusterBarrier empty[kMostStages];  // the consumers have read them

  // One thread calls this. `readers` counts the warps, over the whole cluster, that read a stage.
  // `writers` counts the threads that say when one has landed.
  __device__ __forceinline__ void init(int readers, int stages = kMostStages, int writers = 1) {
    for (int stage = 0; stage < stages; ++stage) {
      full[stage].init(writers);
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
  const int count = kMostStages, stride = 1;
  const unsigned cluster = 1;  // the blocks whose producers fill each other's stages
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

  // For the producer: waits for the current stage to be free.
  __device__ __forceinline__ LoadBarrier& reserve() const {
    barriers.empty[index].wait(phase ^ 1);
    return barriers.full[index];
  }

  // TMA loads of `bytes` in all must follow.
  __device__ __forceinline__ LoadBarrier& reserve(unsigned bytes) const {
    LoadBarrier& landed = reserve();
    landed.arrive_and_expect_tx(bytes);
    return landed;
  }

  // For a consumer: waits for the current stage to land, and returns its offset in bytes.
  __device__ __forceinline__ int acquire() const {
    barriers.full[index].wait(phase);
    return index * stride * sizeof(Stage);
  }

  // Tells each block's producer that this warp has read the stage before the current one.
  __device__ __forceinline__ void release_previous() const {
    const unsigned lane = threadIdx.x % kWarp;
    barriers.empty[(index ? index : count) - 1].arrive(/*block=*/lane, /*if=*/lane < cluster);
  }
};

}  // namespace jaxkern::sm90
