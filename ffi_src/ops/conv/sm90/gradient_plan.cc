#include "ops/conv/sm90/gradient_plan.h"

#include <limits>
#include <numeric>

namespace jaxkern::sm90 {
namespace {

constexpr int kMostHalo = 64;  // each chunk loads it again

// All but the split of the sum.
GradientPlan lay_out(const WeightGradientArgs& args, int index, int steps, int passes) {
  const TileShape tile = kGradientTiles[index];
  const Taps taps(args.window, kMostHalo);
  const int boxes = ceil_div(args.inputs, kBox), each = kConsumers * tile.boxes;
  const int64_t slots = int64_t{taps.groups} * boxes * taps.group_size;
  const int64_t per_clip = ceil_div(ceil_div(args.y_steps, taps.y_phases), steps);
  const int64_t across = ceil_div(args.outputs, tile.columns),
                chunks = args.batch * per_clip * passes;
  require(std::max(slots * across * taps.y_phases, chunks) < 1 << 30, "too large: ", slots,
          " slots of ", chunks, " chunks");

  // A tile may start at any multiple of this within a window's slots.
  const int offset = taps.group_size - std::gcd(each, taps.group_size);
  const int windows = std::min(ceil_div(offset + each, taps.group_size), taps.groups * boxes);
  const int lines = round_up(steps + taps.halo(), 8);
  const int bytes = (ceil_div(tile.columns, kBox) * steps + windows * lines) * kLineBytes;
  return {
      .tile = index,
      .taps = taps,
      .input_boxes = boxes,
      .slots = int(slots),
      .down = int(ceil_div(slots + bool(args.bias), each)),
      .across = int(across),
      .steps = steps,
      .window_lines = lines,
      .ring = {std::min((kSharedBytes - kGradientHeaderBytes) / bytes, kMostGradientStages), bytes},
      .passes = passes,
      .chunks_per_clip = int(per_clip),
      .chunks = int(chunks),
      .whole = 0,
      .rest = 0,
      .splits = 1,
      .carries = false};
}

// In cycles.
double estimate_time(const GradientPlan& plan, int multiprocessors) {
  const TileShape tile = kGradientTiles[plan.tile];
  const double chunk =
      std::max(plan.steps / 16 * tile.slice_cycles(), plan.ring.stage_bytes / 44.0) + 10;
  const double sums = tile.rows() * tile.columns;
  const double whole = plan.whole / multiprocessors * (plan.chunks * chunk + 0.1 * sums);
  const double split = ceil_div(plan.rest * plan.splits, multiprocessors) *
                       (ceil_div(plan.chunks, plan.splits) * chunk + 0.012 * sums);
  return whole + split + (plan.splits > 1 ? 4000 + 2.8e-3 * plan.rest * plan.splits * sums : 0);
}

}  // namespace

GradientPlan choose_gradient_plan(const WeightGradientArgs& args, int passes, int multiprocessors) {
  GradientPlan best = lay_out(args, 0, kBox, passes);
  double least = std::numeric_limits<double>::infinity();
  for (int index = 0; index < int(kGradientTiles.size()); ++index) {
    const TileShape tile = kGradientTiles[index];
    GradientPlan plan = lay_out(args, index, 2 * kBox, passes);
    if (plan.ring.stages < 3 || plan.chunks_per_clip == 1)
      plan = lay_out(args, index, kBox, passes);
    if (plan.ring.stages < 2) continue;

    // The tiles that fill whole waves are not split.
    const int tiles = plan.down * plan.across * plan.taps.y_phases;
    plan.rest = (tiles - 1) % multiprocessors + 1, plan.whole = tiles - plan.rest;
    int64_t room = args.workspace.room<float>() / (tile.rows() * tile.columns);
    plan.carries = int64_t{plan.chunks} * plan.steps > kSegmentSteps && room >= multiprocessors;
    if (plan.carries) room -= multiprocessors;
    const int most =
        clamp(std::min<int64_t>(room, 2 * multiprocessors) / plan.rest, 1, plan.chunks);
    for (plan.splits = 1; plan.splits <= most; ++plan.splits) {
      const double time = estimate_time(plan, multiprocessors);
      if (time < least) best = plan, least = time;
    }
  }
  return best;
}

}  // namespace jaxkern::sm90
