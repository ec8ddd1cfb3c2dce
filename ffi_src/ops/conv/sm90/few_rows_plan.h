// Which layers few_rows.cu takes, and in which tiles.
#pragma once

#include <array>
#include <optional>

#include "ops/conv/conv.h"

namespace jaxkern::sm90 {

struct FewRowsTile {
  int rows, columns, warps;
};

// A larger tile reads its operands less often, but has fewer warps to share out a long sum.
inline constexpr std::array<FewRowsTile, 2> kFewRowsTiles{{{16, 16, 16}, {32, 32, 8}}};

struct FewRowsPlan {
  int tile;
};

// It starts about 1.5 µs sooner than the kernel for short clips, and is slower at everything after
// that. So it takes a layer only if that needs one wave of blocks, and a few rounds of loads.
inline std::optional<FewRowsPlan> choose_few_rows_plan(const ConvArgs& args, int multiprocessors) {
  constexpr int kMostInputs = 1024, kMostInputsOfOneTile = 4096;
  const Window& w = args.window;
  const bool is_product = w.taps * w.stride * w.upsampling == 1 && !w.before &&
                          args.x_steps == args.y_steps && args.groups == 1;
  if (!is_product || args.dtype == DType::kFloat32 || args.transposed || args.in.exists() ||
      args.slope.activation) {
    return {};
  }
  const int64_t rows = args.batch * args.y_steps;
  const auto blocks = [&](FewRowsTile tile) {
    return ceil_div(rows, tile.rows) * ceil_div(args.outputs, tile.columns);
  };
  // These read each weight once, so memory bounds them even with two to a multiprocessor.
  if (rows <= kFewRowsTiles[0].rows && args.inputs <= kMostInputsOfOneTile &&
      blocks(kFewRowsTiles[0]) <= 2 * multiprocessors) {
    return FewRowsPlan{0};
  }
  for (int tile = 0; tile < int(kFewRowsTiles.size()) && args.inputs <= kMostInputs; ++tile) {
    if (blocks(kFewRowsTiles[tile]) <= multiprocessors) return FewRowsPlan{tile};
  }
  return {};
}

void launch_plan(Executor, const ConvArgs&, const FewRowsPlan&);

}  // namespace jaxkern::sm90
