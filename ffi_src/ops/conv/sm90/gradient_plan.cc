#include "ops/conv/sm90/gradient_plan.h"

#include <limits>
#include <numeric>

namespace jaxkern::sm90 {
namespace {

constexpr int kMostHalo = 64;                // lines. Each chunk loads them again.
constexpr double kWorthShorterChunks = 0.9;  // of the steps that long ones would sum
constexpr double kWorthInterleaving = 0.95;  // of the time without

// All but the split of the sum.
GradientPlan lay_out(const WeightGradientArgs& args, int index, int lines, int clips,
                     int most_halo) {
  const TileShape tile = kGradientTiles[index];
  const Taps taps(args.window, most_halo / clips);
  const int boxes = ceil_div(args.group_inputs(), kBox), each = kConsumers * tile.boxes;
  const int64_t slots = int64_t{taps.groups} * boxes * taps.group_size;
  const int64_t per_clip = ceil_div(ceil_div(args.y_steps, taps.y_phases), lines / clips);
  const int64_t across = ceil_div(args.outputs, tile.columns),
                chunks = ceil_div(args.batch, clips) * per_clip;
  require(std::max(slots * across * taps.y_phases, chunks) < 1 << 30, "too large: ", slots,
          " slots of ", chunks, " chunks");

  // A tile may start at any multiple of this within a window's slots.
  const int offset = taps.group_size - std::gcd(each, taps.group_size);
  const int windows = std::min(ceil_div(offset + each, taps.group_size), taps.groups * boxes);
  const int window_lines = round_up(lines + taps.halo() * clips, 8);
  const int window_bytes = window_lines * kBox * element_bytes(args);
  const int cotangent_bytes = lines * round_up(tile.columns * element_bytes(args), kLineBytes);
  const int bytes = cotangent_bytes + windows * window_bytes;
  return {
      .tile = index,
      .taps = taps,
      .input_boxes = boxes,
      .slots = int(slots),
      .down = int(ceil_div(slots + bool(args.bias), each)),
      .across = int(across),
      .lines = lines,
      .clips = clips,
      .window_lines = window_lines,
      .cotangent_bytes = cotangent_bytes,
      .window_bytes = window_bytes,
      .ring = {std::min((kSharedBytes - kGradientHeaderBytes) / bytes, kMostGradientStages), bytes},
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
constexpr double kReadLine = 1.1;       // of a product's operands, in shared memory
constexpr double kAwaitedOperand = 62;  // for each float32 product, where few are in flight
constexpr double kFinishedSum = 0.1, kSumSetAside = 0.012;
// The second kernel, which adds the parts: its launch, and each of the sums that the GPU reads.
constexpr double kAddingLaunch = 4000, kAddedSum = 2.8e-3;
}  // namespace cost

double estimate_chunk(const WeightGradientArgs& args, const GradientPlan& plan) {
  const TileShape tile = kGradientTiles[plan.tile];
  const int slices = plan.lines * element_bytes(args) / kSliceBytes;
  const int products = slices * kConsumers * tile.boxes;
  const double reading = products * (kBox + tile.columns) * kSliceBytes / kLineBytes;
  double multiplying = std::max(products * tile.columns / 2.0, reading * cost::kReadLine);
  if (args.dtype == DType::kFloat32) {
    // Shared memory also takes the stage in, and its cotangent out and in again.
    const double moving = (plan.ring.stage_bytes + 2 * plan.cotangent_bytes) / kLineBytes;
    const double waiting = count_in_flight(tile) == 2 ? products * cost::kAwaitedOperand : 0;
    multiplying = std::max({multiplying, reading + moving, waiting});
  }
  const double loading = plan.ring.stage_bytes * kLoadedByteCycles;
  const int signal_lines = (plan.ring.stage_bytes - plan.cotangent_bytes) / kLineBytes;
  const double activating = activating_cycles(args.input_activation, kGradientActivators);
  return with_activators(std::max(multiplying, loading), signal_lines, activating) + cost::kChunk;
}

// The layout that takes the least work in all. Its ring has under two stages if none fits.
GradientPlan choose_layout(const WeightGradientArgs& args, int index) {
  const bool is_float = args.dtype == DType::kFloat32;
  const int least_lines = kLineBytes / element_bytes(args);
  const int most_clips = std::min<int64_t>(is_float ? kSliceLines : kBox, 2 * args.batch - 1);
  GradientPlan best{};
  double least = std::numeric_limits<double>::infinity();
  for (int clips = 1; clips <= most_clips; clips *= 2) {
    for (int most_halo : {kMostHalo, kMostHalo / 4, 0}) {
      // Long chunks have less halo, and short ones less padding at the end of a short clip.
      GradientPlan plan = lay_out(args, index, 2 * least_lines, clips, most_halo);
      const GradientPlan shorter = lay_out(args, index, least_lines, clips, most_halo);
      const bool pads_less = shorter.chunks < kWorthShorterChunks * 2 * plan.chunks;
      if (plan.ring.stages < 3 + is_float || pads_less) plan = shorter;
      const double work = double(plan.down) * plan.chunks * estimate_chunk(args, plan);
      if (plan.ring.stages >= 2 + is_float && work < kWorthInterleaving * least)
        best = plan, least = work;
      if (plan.taps.halo() == 0 || (!is_float && clips == 1)) break;
    }
    if (best.chunks_per_clip > 1 / (1 - kWorthInterleaving))
      break;  // few of its chunks have padding
  }
  return best;
}

double estimate_time(const WeightGradientArgs& args, const GradientPlan& plan,
                     int multiprocessors) {
  const TileShape tile = kGradientTiles[plan.tile];
  const double chunk = estimate_chunk(args, plan);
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

GradientPlan choose_gradient_plan(const WeightGradientArgs& args, int multiprocessors) {
  GradientPlan best{};
  double least = std::numeric_limits<double>::infinity();
  for (int index = 0; index < int(kGradientTiles.size()); ++index) {
    const TileShape tile = kGradientTiles[index];
    if (!tile.fits_groups(args)) continue;
    // Tiles that start within a box are slower than the model says, unless they fit exactly.
    if (tile.columns % kBox && tile.columns < args.outputs && args.outputs % tile.columns) continue;
    GradientPlan plan = choose_layout(args, index);
    if (plan.ring.stages < 2) continue;

    // The tiles that fill whole waves are not split.
    const int tiles = plan.down * plan.across * plan.taps.y_phases;
    plan.rest = (tiles - 1) % multiprocessors + 1, plan.whole = tiles - plan.rest;
    int64_t room = args.workspace.room<float>() / (tile.rows() * tile.columns);
    plan.carries = int64_t{plan.chunks} * plan.lines > kSegmentSteps && room >= multiprocessors;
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
