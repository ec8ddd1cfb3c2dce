// Which kernel runs a call's layers: that for long clips, that for a product of a few rows, or
// that for short clips, which can take them all in one launch.
#pragma once

#include <variant>
#include <vector>

#include "ops/conv/sm90/few_rows_plan.h"
#include "ops/conv/sm90/forward_plan.h"
#include "ops/conv/sm90/short_plan.h"

namespace jaxkern::sm90 {

struct Launch {
  std::vector<ConvArgs> layers;  // one, unless the plan is for short clips
  std::variant<ForwardPlan, FewRowsPlan, ShortPlan> plan;
};

std::vector<Launch> plan_launches(std::span<const ConvArgs>, int multiprocessors);

}  // namespace jaxkern::sm90
