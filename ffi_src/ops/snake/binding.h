// The attributes that describe the anti-aliased Snake's filters.
#pragma once

#include <algorithm>
#include <string>

#include "jaxkern/call.h"
#include "ops/snake/snake.h"

namespace jaxkern {

inline Resampler take_resampler(const Call& call, const std::string& name) {
  const auto ratio = call.attribute<int64_t>(name + "_ratio");
  const auto taps = call.attribute<std::span<const float>>(name + "_filter");
  require(ratio >= 1 && ratio <= Resampler::kMaxRatio, name, "_ratio is ", ratio,
          ", expected 1 to ", Resampler::kMaxRatio);
  const bool up = name == "up";
  const int least = up ? 2 * ratio : 1,
            count = std::min<size_t>(taps.size(), Resampler::kMaxTaps + 1);
  require(count >= least && count <= Resampler::kMaxTaps, name, "_filter has ", taps.size(),
          " taps, expected ", least, " to ", Resampler::kMaxTaps);
  Resampler resampler{int(ratio), count, (count - (up ? int(ratio) : 1)) / 2, {}};
  std::ranges::transform(taps, resampler.tap, [&](float tap) { return up ? ratio * tap : tap; });
  return resampler;
}

inline SnakeFilters take_filters(const Call& call) {
  return {take_resampler(call, "up"), take_resampler(call, "down")};
}

}  // namespace jaxkern
