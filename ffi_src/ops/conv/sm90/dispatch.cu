// Launches what route.h chooses, on the current device.
#include "jaxkern/cuda/launch.cuh"
#include "ops/conv/sm90/kernels.h"
#include "ops/conv/sm90/route.h"

namespace jaxkern::sm90 {

void conv1d(Executor stream, std::span<const ConvArgs> members) {
  const int multiprocessors = device_attribute(cudaDevAttrMultiProcessorCount);
  for (const auto& [layers, plan] : plan_launches(members, multiprocessors)) {
    if (const auto* const long_plan = std::get_if<ForwardPlan>(&plan)) {
      launch_plan(stream, layers[0], *long_plan);
    } else if (const auto* const few_rows = std::get_if<FewRowsPlan>(&plan)) {
      launch_plan(stream, layers[0], *few_rows);
    } else {
      launch_plan(stream, layers, std::get<ShortPlan>(plan));
    }
  }
}

}  // namespace jaxkern::sm90
