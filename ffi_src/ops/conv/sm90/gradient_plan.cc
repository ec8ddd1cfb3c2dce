#include "ops/conv/sm90/gradient_plan.h"

#include <limits>
#include <numeric>

namespace jaxkern::sm90 {
namespace {

constexpr int kMostHalo = 64;                // each chunk loads it again
constexpr double kWorthShorterChunks = 0.9;  // of the steps that long ones would sum

// All but the split of the sum.
GradientPlan lay_out(const WeightGradientArgs& args, int index, int steps, int passes) {
  const TileShape tile = kGradientTiles[index];
  const Taps taps(args.window, kMostHalo);
  const int boxes = ceil_div(args.group_inputs(), kBox), each = kConsumers * tile.boxes;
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

// In a multiprocessor's cycles, measured on an H100.
namespace cost {
constexpr double kChunk = 10;
constexpr double kFinishedSum = 0.1, kSumSetAside = 0.012;
// The second kernel, which adds the parts: its launch, and each of the sums that the GPU reads.
constexpr double kAddingLaunch = 4000, kAddedSum = 2.8e-3;
}  // namespace cost

double estimate_time(const WeightGradientArgs& args, const GradientPlan& plan,
                     int multiprocessors) {
  const TileShape tile = kGradientTiles[plan.tile];
  const double multiplying = plan.steps / kSliceLines * tile.slice_cycles();
  const double loading = plan.ring.stage_bytes * kLoadedByteCycles;
  const int signal_lines =
      plan.ring.stage_bytes / kLineBytes - ceil_div(tile.columns, kBox) * plan.steps;
  const double activating = activating_cycles(args.input_activation, kGradientActivators);
  const double chunk =
      with_activators(std::max(multiplying, loading), signal_lines, activating) + cost::kChunk;
  const double sums = tile.rows() * tile.columns;
  const int parts = plan.rest * plan.splits;
  const double whole =
      plan.whole / multiprocessors * (plan.chunks * chunk + cost::kFinishedSum * sums);
  const double split = ceil_div(parts, multiprocessors) *
                       (ceil_div(plan.chunks, plan.splits) * chunk + cost::kSumSetAside * sums);
  const double adding = plan.splits > 1 ? cost::kAddingLaunch + cost::kAddedSum * parts * sums : 0;
  return whole + split + adding;
}

}  // namespace

GradientPlan choose_gradient_plan(const WeightGradientArgs& args, int passes, int multiprocessors) {
  GradientPlan best = lay_out(args, 0, kBox, passes);
  double least = std::numeric_limits<double>::infinity();
  for (int index = 0; index < int(kGradientTiles.size()); ++index) {
    const TileShape tile = kGradientTiles[index];
    if (!tile.fits_groups(args)) continue;
    // Tiles that start within a box are slower than the model says, unless they fit exactly.
    if (tile.columns % kBox && tile.columns < args.outputs && args.outputs % tile.columns) continue;
    // Long chunks have less halo, and short ones less padding at the end of a short clip.
    GradientPlan plan = lay_out(args, index, 2 * kBox, passes);
    const GradientPlan shorter = lay_out(args, index, kBox, passes);
    const bool pads_less = shorter.chunks_per_clip < kWorthShorterChunks * 2 * plan.chunks_per_clip;
    if (plan.ring.stages < 3 || plan.chunks_per_clip == 1 || pads_less) plan = shorter;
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
      const double time = estimate_time(args, plan, multiprocessors);
      if (time < least) best = plan, least = time;
    }
  }
  return best;
}

}  // namespace jaxkern::sm90
