// Warp specialisation: a block's first warpgroup is the producer, and the others are consumers.
//
// Each consumer owns the named barrier of its own index, and `PingPong` the two after those.
#pragma once

#include <cutlass/arch/barrier.h>
#include <cutlass/arch/reg_reconfig.h>

#include "jaxkern/cuda/launch.cuh"
#include "sm90/box.h"

namespace jaxkern::sm90 {

// From 0, or -1 for the producer. The shuffle tells the compiler that a whole warp agrees on it.
__device__ __forceinline__ int consumer_index() {
  return __shfl_sync(kWholeWarp, threadIdx.x / kWarpgroup, 0) - 1;
}

__device__ __forceinline__ int warp_index() {
  return __shfl_sync(kWholeWarp, threadIdx.x / kWarp, 0);
}

// The same, but the compiler does not know that it is.
__device__ __forceinline__ int fresh_warp_index() {
  int thread;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
  return __shfl_sync(kWholeWarp, thread / kWarp, 0);
}

__device__ __forceinline__ void sync_consumer(int consumer) {
  cutlass::arch::NamedBarrier::sync(kWarpgroup, consumer);
}

// Moves registers from the producer to the consumers, whose sums need more than an even share. The
// block must have its multiprocessor to itself. A lone consumer has enough as it is.
template <int kConsumers, int kProducerRegisters, int kProducers = 1>
struct RegisterShares {
  static constexpr int kEven = 65536 / (kWarpgroup * (kProducers + kConsumers)) / 8 * 8;
  static constexpr int kConsumer =
      (kEven * (kProducers + kConsumers) - kProducers * kProducerRegisters) / kConsumers / 8 * 8;

  __device__ __forceinline__ static void give_as_producer() {
    if constexpr (kConsumers > 1) cutlass::arch::warpgroup_reg_dealloc<kProducerRegisters>();
  }

  __device__ __forceinline__ static void take_as_consumer() {
    if constexpr (kConsumers > 1) cutlass::arch::warpgroup_reg_alloc<kConsumer>();
  }
};

// For a warpgroup whose threads were launched with kFrom registers each.
template <int kFrom, int kTo>
__device__ __forceinline__ void set_registers() {
  if constexpr (kTo > kFrom) cutlass::arch::warpgroup_reg_alloc<kTo>();
  if constexpr (kTo < kFrom) cutlass::arch::warpgroup_reg_dealloc<kTo>();
}

// Lets two consumers use the tensor cores in turn.
struct PingPong {
  static constexpr int kFirstBarrier = 2;

  __device__ __forceinline__ static void wait(int consumer) {
    cutlass::arch::NamedBarrier::sync(2 * kWarpgroup, kFirstBarrier + consumer);
  }

  __device__ __forceinline__ static void hand_over(int consumer) {
    cutlass::arch::NamedBarrier::arrive(2 * kWarpgroup, kFirstBarrier + 1 - consumer);
  }
};

}  // namespace jaxkern::sm90
