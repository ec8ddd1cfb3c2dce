// The 16-bit anti-aliased Snake on Hopper's tensor cores, and which calls that can take.
#pragma once

#include <algorithm>
#include <cmath>
#include <tuple>

#include "ops/members.h"
#include "ops/snake/snake.h"

namespace jaxkern::sm90 {

// Whether these filters have the shape of the bands, and a gain at which float16 holds their taps.
inline bool fits_bands(const SnakeFilters& filters) {
  const auto has_usual_gain = [](const Resampler& filter) {
    float peak = 0;
    for (int k = 0; k < filter.taps; ++k) peak = std::max(peak, std::abs(filter.tap[k]));
    return peak >= 0x1p-4f && peak <= 0x1p8f;
  };
  return filters.can_stream() && filters.up.ratio == 2 && has_usual_gain(filters.up) &&
         has_usual_gain(filters.down);
}

// A tile is 128 steps of 64 channels. The streaming kernel is faster on much less than that.
inline bool supports(const SnakeArgs& args, const SnakeFilters& filters) {
  const auto [outer, length, inner] = args.rows;
  return args.dtype != DType::kFloat32 && fits_bands(filters) && inner >= 48 &&
         widest_unit(args.x, args.derivative, args.addend, args.out, 2 * inner) == 16 &&
         (args.pass == Pass::kForward || args.derivative) && outer > 0 && length >= 112 &&
         std::max({outer, length, inner}) < 1 << 29;
}

// Only forward passes of one shape share a launch.
inline bool supports(std::span<const SnakeArgs> members, const SnakeFilters& filters) {
  const auto kind = [](const SnakeArgs& args) {
    return std::tuple(args.dtype, args.rows.outer, args.rows.length, args.rows.inner,
                      args.may_use_tf32);
  };
  return std::ranges::all_of(members, [&](const SnakeArgs& args) {
    const bool is_alike = args.pass == Pass::kForward && kind(args) == kind(members[0]);
    return supports(args, filters) && (members.size() == 1 || is_alike);
  });
}

void anti_alias_snakes(Executor, std::span<const SnakeArgs>, const SnakeFilters&);

}  // namespace jaxkern::sm90
