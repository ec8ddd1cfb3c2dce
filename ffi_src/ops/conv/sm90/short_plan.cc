#include "ops/conv/sm90/short_plan.h"

#include <limits>

namespace jaxkern::sm90 {
namespace {

constexpr double kNever = std::numeric_limits<double>::infinity();
// Lines of a stage beyond the tile's rows. With none, each tap loads the signal again.
constexpr std::array kHalos{256, 128, 0};
constexpr int kMostStepTiles = 8;  // that a clip is cut into, to fill tiles with other clips
// How many clusters of each size an H100 runs at once. Each must lie within one group of its
// multiprocessors, so some of those stay idle.
constexpr std::array<int, kMostSplits + 1> kClusters{0, 132, 66, 39, 30, 22, 17, 15, 15};

// In a multiprocessor's cycles, measured on an H100.
namespace cost {
constexpr double kBlockStart = 500, kLaterWave = 4000, kSplit = 300, kStage = 100;
// TMA takes this much longer to fill a line with zeros than to load one, if all the GPU does so.
constexpr double kPaddingLine = 5;
// Beyond what a Snake costs with long clips, whose rings have more than two stages of the signal.
constexpr double kSnakeLine = 5;
constexpr double kStoredSum = 0.18, kRemoteSum = 0.2;
}  // namespace cost

// In a stage, on average. A window of all the taps has all of the padding, and one tap a quarter.
double count_padding_lines(const ConvArgs& args, const ShortLayout& layout) {
  const Window& w = args.window;
  const double reach = (w.taps - 1.0) * w.dilation / layout.taps.period;
  const double padding =
      layout.steps * layout.step_tiles + reach - ceil_div(args.x_steps, w.stride);
  const double share = (1 + 3 * layout.taps.halo() / std::max(reach, 1.0)) / 4 / layout.step_tiles;
  return std::clamp(padding * share * layout.clips, 0.0, 1.0 * layout.loaded_lines());
}

// For one block, which has so many of a tile's taps, each for a line of inputs.
double estimate_loop(const ConvArgs& args, TileShape tile, const ShortLayout& layout, double taps) {
  const double slices =
      std::max(ceil_div(args.group_inputs() * element_bytes(args), kSliceBytes), int64_t{2}) /
      double(count_chunks(args));
  const int consumers = ceil_div(layout.rows(), tile.boxes * kBox);
  const double multiplying = taps * slices * tile.slice_cycles() * consumers / kConsumers;
  const double stages = 1 + (taps - 1) / layout.taps.group_size;
  const double signal_lines = stages * layout.loaded_lines();
  const double loading =
      stages * count_padding_lines(args, layout) * cost::kPaddingLine +
      (signal_lines + taps * tile.columns) * slices * kSliceBytes * kLoadedByteCycles;
  const double each_line = activating_cycles(args.in, count_activators(tile));
  return with_activators(std::max(multiplying, loading), signal_lines, each_line) +
         bool(args.in.snake.alpha) * signal_lines * cost::kSnakeLine + stages * cost::kStage +
         layout.loaded_lines() * each_line;
}

int64_t count_taps(const ConvArgs& args, const ShortLayout& layout) {
  return layout.taps.count_at(0) * count_chunks(args);
}

// With rings of two stages.
ShortLayout lay_out(const ConvArgs& args, TileShape tile, int steps, int most_halo) {
  const int64_t lines = ceil_div(args.y_steps, args.window.upsampling);
  const int64_t clip_tiles = ceil_div(args.batch, tile.rows() / steps);
  const int clips = ceil_div(args.batch, clip_tiles);
  const Taps taps(args.window, most_halo / clips);
  // A second copy starts on a multiple of 8 lines, where the swizzle does.
  const int boxes = ceil_div(steps + taps.halo(), kMostBoxLines);
  const int box_steps = round_up(ceil_div(steps + taps.halo(), boxes), boxes > 1 ? 8 : 1);
  const int read_lines = tile.rows() + taps.halo() * clips;
  return {.taps = taps,
          .clips = clips,
          .steps = steps,
          .step_tiles = int(ceil_div(lines, steps)),
          .clip_tiles = int(clip_tiles),
          .column_tiles = int(ceil_div(args.outputs, tile.columns)),
          .signal_boxes = boxes,
          .box_steps = box_steps,
          .signal = {2, round_up(std::max(read_lines, boxes * box_steps * clips), 8) * kLineBytes},
          .weights = {2, tile.columns * kLineBytes}};
}

// Gives what is left of shared memory to the ring that looks fewer taps ahead.
void deepen_rings(ShortLayout& layout, int room) {
  const auto has_room = [&](const RingShape& ring) {
    const int bytes = layout.signal.bytes() + layout.weights.bytes();
    return ring.stages < kMostShortStages && bytes + ring.stage_bytes <= room;
  };
  while (has_room(layout.signal) || has_room(layout.weights)) {
    const bool signal_lags =
        (layout.signal.stages - 1) * layout.taps.group_size < layout.weights.stages;
    const bool grows_signal = has_room(layout.signal) && (signal_lags || !has_room(layout.weights));
    ++(grows_signal ? layout.signal : layout.weights).stages;
  }
}

// The one that takes the least work in all. Few steps of many clips fill the tiles best, and many
// steps of few clips have the least halo.
ShortLayout choose_layout(const ConvArgs& args, TileShape tile) {
  const int64_t lines = ceil_div(args.y_steps, args.window.upsampling);
  ShortLayout best{};
  double least = kNever;
  const auto consider = [&](int64_t steps) {
    for (int most_halo : kHalos) {
      const ShortLayout layout = lay_out(args, tile, steps, most_halo);
      const double work =
          layout.tiles() * (cost::kBlockStart + cost::kLaterWave +
                            estimate_loop(args, tile, layout, count_taps(args, layout)));
      if (work < least) best = layout, least = work;
      if (layout.taps.halo() == 0) return;
    }
  };
  consider(ceil_div(lines, ceil_div(lines, tile.rows())));
  for (int clips = 2; clips <= std::min<int64_t>(args.batch, tile.rows()); clips *= 2) {
    const int64_t step_tiles = ceil_div(lines, tile.rows() / clips);
    if (step_tiles > kMostStepTiles) break;
    if (step_tiles > 1) consider(ceil_div(lines, step_tiles));
  }
  return best;
}

// With rings of two stages.
ShortPlan choose_layouts(std::span<const ConvArgs> layers, int tile) {
  ShortPlan plan{tile, 1, {}};
  std::ranges::transform(layers, plan.layouts.begin(), [&](const ConvArgs& args) {
    return choose_layout(args, kShortTiles[tile]);
  });
  return plan;
}

ShortPlan with_deep_rings(ShortPlan plan, size_t layers) {
  const int room = kSharedBytes - kShortHeaderBytes - plan.received_bytes();
  for (size_t member = 0; member < layers; ++member) deepen_rings(plan.layouts[member], room);
  return plan;
}

int row_bytes(int tile) { return sums_pitch(kShortTiles[tile].columns) * sizeof(float); }

}  // namespace

int ShortPlan::ring_bytes() const {
  int bytes = 0;
  for (const ShortLayout& layout : layouts) {
    bytes = std::max(
        {bytes, layout.signal.bytes() + layout.weights.bytes(), layout.rows() * row_bytes(tile)});
  }
  return bytes;
}

int ShortPlan::received_bytes() const {
  const int rows = std::ranges::max(layouts, {}, &ShortLayout::rows).rows();
  return (splits - 1) * ceil_div(rows, splits) * row_bytes(tile);
}

double estimate_time(std::span<const ConvArgs> layers, const ShortPlan& plan, int multiprocessors) {
  const TileShape tile = kShortTiles[plan.tile];
  const int slots = std::max(kClusters[plan.splits] * multiprocessors / kClusters[1], 1);

  // Each cluster takes the slot that is free first. These are the slots, by when that is.
  struct Slots {
    double free_at;
    int64_t count;
  };
  std::array<Slots, kMostMembers + 1> pool{{{0, slots}}};
  size_t used = 1;
  double end = 0;
  for (size_t member = 0; member < layers.size(); ++member) {
    const ShortLayout& layout = plan.layouts[member];
    const double sums = layout.rows() * tile.columns;
    const double adding =
        plan.splits > 1 ? cost::kSplit * plan.splits + cost::kRemoteSum * sums : 0;
    const double taps = ceil_div(count_taps(layers[member], layout), plan.splits);
    const double each = cost::kBlockStart + estimate_loop(layers[member], tile, layout, taps) +
                        adding + cost::kStoredSum * sums / plan.splits;
    for (int64_t left = layout.tiles(); left > 0;) {
      Slots& first = *std::ranges::min_element(std::span(pool).first(used), {}, &Slots::free_at);
      const int64_t waves = used == 1 ? std::max<int64_t>(left / first.count, 1) : 1;
      const int64_t taken = std::min(left, first.count);
      const double done = first.free_at + waves * (each + cost::kLaterWave);
      if (taken == first.count) {
        first.free_at = done;
      } else {
        first.count -= taken, pool[used++] = {done, taken};
      }
      left -= waves * taken, end = std::max(end, done - cost::kLaterWave);
    }
  }
  return end;
}

ShortPlan choose_short_plan(std::span<const ConvArgs> layers, int multiprocessors) {
  ShortPlan best{};
  double least = kNever;
  for (int tile = 0; tile < int(kShortTiles.size()); ++tile) {
    const auto fits = [&](const ConvArgs& args) { return kShortTiles[tile].fits_groups(args); };
    if (!std::ranges::all_of(layers, fits)) continue;
    ShortPlan plan = choose_layouts(layers, tile);
    for (; plan.splits <= std::min(kMostSplits, multiprocessors); ++plan.splits) {
      if (plan.shared_bytes() > kSharedBytes) continue;
      const double time = estimate_time(layers, plan, multiprocessors);
      if (time < least) best = plan, least = time;
    }
  }
  return with_deep_rings(best, layers.size());
}

}  // namespace jaxkern::sm90
