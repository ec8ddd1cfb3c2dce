#include "ops/conv/sm90/forward_plan.h"

#include <limits>

namespace jaxkern::sm90 {
namespace {

// More would leave too few stages. Taps that reach further load the signal again.
constexpr int kMostHalo = 128;

// Gives what is left of shared memory to the ring that looks fewer taps ahead. The signal comes
// from further away, so it needs more.
void deepen_rings(ForwardPlan& plan) {
  const auto has_room = [&](const RingShape& ring, int most) {
    return ring.stages < most && plan.shared_bytes() + ring.stage_bytes <= kSharedBytes;
  };
  while (true) {
    const bool signal = has_room(plan.signal, kMostSignalStages);
    const bool weights = !plan.resident && has_room(plan.weights, kMostWeightStages);
    if (!signal && !weights) return;
    const bool signal_lags =
        (plan.signal.stages - 1) * plan.taps.group_size < 2 * (plan.weights.stages - 1);
    ++(signal && (signal_lags || !weights) ? plan.signal : plan.weights).stages;
  }
}

// In a multiprocessor's cycles, measured on an H100.
namespace cost {
constexpr double kTileStart = 400, kStoredBox = 350;
// Where the ring is too shallow to load a residual during the products.
constexpr int kShallowStages = 3;
constexpr double kLateResidual = 1000;
}  // namespace cost

}  // namespace

int64_t count_tiles(const ConvArgs& args, TileShape tile) {
  const int64_t phases = args.window.upsampling;
  return args.batch * phases * ceil_div(args.outputs, tile.columns) *
         ceil_div(ceil_div(args.y_steps, phases), tile.rows());
}

double estimate_time(const ConvArgs& args, const ForwardPlan& plan, int multiprocessors) {
  const TileShape tile = kForwardTiles[plan.tile];
  const Taps& taps = plan.taps;
  const double waves = ceil_div(count_tiles(args, tile), multiprocessors);
  const double count = ceil_div(taps.count, taps.y_phases);
  const double slices = ceil_div(args.group_inputs() * element_bytes(args), kSliceBytes);
  const double multiplying = count * slices * tile.slice_cycles();
  const double signal_lines = taps.groups * (tile.rows() + taps.halo());
  const double lines = signal_lines + !plan.resident * count * tile.columns;
  const double loading = lines * slices * kSliceBytes * kLoadedByteCycles;
  double epilogue = cost::kStoredBox * tile.boxes * ceil_div(tile.columns, kBox);

  const int activators = std::max(count_activators(tile, args.out.is_linear()), 1);
  if (args.slope.activation) {
    const int64_t across = ceil_div(tile.columns * element_bytes(args), kLineBytes);
    epilogue += tile.rows() * across * activating_cycles(args.slope.activation, activators);
  }
  const double each_line = activating_cycles(args.in, activators);
  const double loop =
      with_activators(std::max(multiplying, loading), signal_lines * count_chunks(args), each_line);
  if (args.out.is_linear() && plan.signal.stages <= cost::kShallowStages) {
    epilogue += args.out.residual_count * cost::kLateResidual;
  }
  return waves * (cost::kTileStart + loop + epilogue);
}

int ForwardPlan::shared_bytes() const {
  return kHeaderBytes + signal.bytes() + weights.bytes() + kConsumers * stagings * kBoxBytes +
         other_bytes;
}

ForwardPlan lay_out(const ConvArgs& args, int rows, int columns) {
  const Taps taps(args.window, kMostHalo);
  const int boxes = ceil_div(rows + taps.halo(), kMostBoxLines);
  const int lines = round_up(ceil_div(rows + taps.halo(), boxes), 8);
  const int weight_lines =
      args.transposed ? columns : clamp(round_up(args.group_inputs(), 16), 32, kBox);
  const int weight_boxes = args.transposed ? 1 : ceil_div(columns, kBox);
  const int tap_bytes = weight_boxes * weight_lines * kLineBytes;
  const bool stages_residual = args.out.residual_count && !args.out.is_linear();
  return {.tile = 0,
          .rows = rows,
          .columns = columns,
          .taps = taps,
          .signal_boxes = boxes,
          .signal_box_lines = lines,
          .weight_box_lines = weight_lines,
          .tap_bytes = tap_bytes,
          .signal = {2, boxes * lines * kLineBytes},
          .weights = {2, tap_bytes},
          .stagings = args.out.float_result ? 0 : kStagings + stages_residual,
          .other_bytes = 0,
          .resident = false};
}

void fill_shared_memory(const ConvArgs& args, ForwardPlan& plan, bool may_be_resident) {
  const int64_t all = plan.taps.count * count_chunks(args);
  if (may_be_resident && all <= kMostWeightStages) {
    ForwardPlan resident = plan;
    resident.weights.stages = all, resident.resident = true;
    if (resident.shared_bytes() <= kSharedBytes) plan = resident;
  }
  deepen_rings(plan);
}

ForwardPlan plan_forward(const ConvArgs& args, int index) {
  const TileShape tile = kForwardTiles[index];
  ForwardPlan plan = lay_out(args, tile.rows(), tile.columns);
  plan.tile = index;
  fill_shared_memory(args, plan, plan.taps.y_phases == 1 && args.outputs <= tile.columns);
  return plan;
}

ForwardPlan choose_forward_plan(const ConvArgs& args, int multiprocessors) {
  int best = 0;
  double least = std::numeric_limits<double>::infinity();
  for (int index = 0; index < int(kForwardTiles.size()); ++index) {
    // The epilogue stores whole boxes, which would run into the next tile.
    const int columns = kForwardTiles[index].columns;
    if (columns % kBox && columns < args.outputs) continue;
    if (!kForwardTiles[index].fits_groups(args)) continue;
    const bool needs_activators = args.in.exists() || args.out.rescales();
    if (needs_activators && !count_activators(kForwardTiles[index], args.out.is_linear())) continue;
    const ForwardPlan plan = plan_forward(args, index);
    if (plan.shared_bytes() > kSharedBytes) continue;
    const double time = estimate_time(args, plan, multiprocessors);
    if (time < least) best = index, least = time;
  }
  return plan_forward(args, best);
}

}  // namespace jaxkern::sm90
