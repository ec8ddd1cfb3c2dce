// Finds out whether this build runs on a GPU, by asking the driver to load a kernel there.
#include <cstdio>
#include <thread>

#include "jaxkern/cuda/launch.cuh"
#include "manifest.h"

namespace jaxkern {
namespace {

#ifdef JAXKERN_SM90
constexpr bool kHasSm90 = true;
#else
constexpr bool kHasSm90 = false;
#endif

__global__ void empty_kernel() {}

void probe(int ordinal, Support* support) {
  // On a thread of its own, since XLA keeps track of which device is current on the others.
  std::thread([=] {
    try {
      check(cudaSetDevice(ordinal));
      cudaFuncAttributes attributes;
      check(cudaFuncGetAttributes(&attributes, empty_kernel));
      support->sm90 = runs_sm90();
    } catch (const std::exception& error) {
      snprintf(support->obstacle, sizeof(support->obstacle), "%s", error.what());
    }
  }).join();
}

}  // namespace

bool runs_sm90() { return kHasSm90 && device_attribute(cudaDevAttrComputeCapabilityMajor) == 9; }

void describe_platform(Manifest& manifest) { manifest.has_sm90 = kHasSm90, manifest.probe = probe; }

}  // namespace jaxkern
