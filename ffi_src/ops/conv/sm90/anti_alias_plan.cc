#include "ops/conv/sm90/anti_alias_plan.h"

namespace jaxkern::sm90 {
namespace {

// Larger tiles repeat less of their halo, and take longer to fill and drain the pipeline.
constexpr int kTileElements = 20000;
// A small ring of weights starves the tensor cores. Give up the second activated tile to have a
// good one, and shorten the tiles to have the least.
constexpr int kGoodRingBytes = 45000, kLeastRingBytes = 27000;
constexpr int kMostStageBytes = 19000;  // larger stages need fewer barriers, but are refilled later

// A multiprocessor's cycles for a box of steps, measured on an H100.
double estimate_box(const AntiAliasConvArgs& args) {
  constexpr double kActivatedInput = 25, kLeastSlice = 25, kSliceColumn = 0.63;
  const double slice = std::max(kLeastSlice, kSliceColumn * args.weights.columns);
  return kActivatedInput * args.inputs + args.weights.chunks / 2 * slice;
}

}  // namespace

AntiAliasPlan::AntiAliasPlan(const AntiAliasConvArgs& args) {
  const Window& w = args.window;
  lead = (w.before + 7) & ~7;
  halo_blocks = ceil_div(lead - w.before + (w.taps - 1) * w.dilation, 8);
  planes = args.inputs / args.weights.width;
  slices = args.weights.chunks / 2;

  // Two tiles in each ring let all the roles work at once. Layers with so many weights that they
  // lack the room spend most of their time multiplying, which hides a load anyway.
  const auto fit_streamed = [&](int boxes, int raw_count, int activated_count) {
    size_tiles(args, boxes, raw_count, activated_count);
    return fit_ring(args, activated_count > 1 ? kGoodRingBytes : kLeastRingBytes);
  };
  require(fit_resident(args) || fit_streamed(kConsumers, 2, 2) || fit_streamed(kConsumers, 1, 2) ||
              fit_streamed(kConsumers, 1, 1) || fit_streamed(2, 1, 1) || fit_streamed(1, 1, 1),
          "a tile does not fit in shared memory");
  locate_slices(w);
}

void AntiAliasPlan::size_tiles(const AntiAliasConvArgs& args, int boxes, int raw_count,
                               int activated_count) {
  // Runs are equal, so the last may pass the end by less than a block for each.
  const int most_runs = 2 * kActivators / (args.inputs / 8);
  const int steps = boxes * kBox + 8 * (halo_blocks + most_runs - 1);
  tile_boxes = boxes;
  plane_bytes = (steps + 1) * kChunkBytes;  // the 1 puts neighbours in different banks
  // A raw tile has a block more on either side. An odd octet's idle partner reads one step further.
  raw = {raw_count, round_up((steps + 17) * planes * kChunkBytes, 128)};
  const int all_planes = round_up(args.inputs, 16) / args.weights.width;
  activated = {activated_count, round_up(all_planes * plane_bytes, 128)};
}

bool AntiAliasPlan::fit_resident(const AntiAliasConvArgs& args) {
  stage_slices = slices, weights = {1, slices * args.weights.columns * kSliceBytes};
  const int passes = std::max<int>(kTileElements / (kConsumers * kBox * args.inputs), 1);
  for (int boxes = passes * kConsumers; boxes > 0; boxes -= kConsumers) {
    size_tiles(args, boxes, 2, 2);
    if (shared_bytes() <= kSharedBytes) return true;
  }
  return false;
}

bool AntiAliasPlan::fit_ring(const AntiAliasConvArgs& args, int least_bytes) {
  const int room = kSharedBytes - kHeaderBytes - raw.bytes() - activated.bytes();
  const int round_bytes = kRoundSlices * args.weights.columns * kSliceBytes;
  if (room < least_bytes) return false;
  const int rounds = std::max(std::min(room / 3, kMostStageBytes) / round_bytes, 1);
  stage_slices = std::min(rounds * kRoundSlices, slices);
  const int stage_bytes = stage_slices / kRoundSlices * round_bytes;
  weights = {is_resident() ? 1 : std::min(room / stage_bytes, kMostWeightStages), stage_bytes};
  return true;
}

void AntiAliasPlan::locate_slices(const Window& w) {
  const auto chunk = [&](int index) {
    index = std::min<int>(index, planes * w.taps - 1);  // later ones meet weights of zero
    const int step = lead - w.before + index % w.taps * w.dilation;
    return int(index / w.taps * plane_bytes + step * kChunkBytes);
  };
  for (int s = 0; s < slices; ++s) {
    slice_offsets[s] = DescriptorOffset::of(chunk(2 * s), chunk(2 * s + 1) - chunk(2 * s));
  }
}

std::array<int, kMostMembers> share_blocks(std::span<const AntiAliasConvArgs> layers,
                                           int multiprocessors) {
  std::array<int, kMostMembers> blocks{};
  std::array<double, kMostMembers> times{};  // zero once a layer has a block for each box
  const auto add_block = [&](int member) {
    const AntiAliasConvArgs& args = layers[member];
    const int64_t boxes = args.batch * ceil_div(args.y_steps, kBox);
    times[member] =
        ++blocks[member] < boxes ? estimate_box(args) * ceil_div(boxes, blocks[member]) : 0;
  };
  for (size_t member = 0; member < layers.size(); ++member) add_block(member);
  for (int left = multiprocessors - layers.size(); left > 0; --left) {
    const auto slowest = std::ranges::max_element(times);
    if (*slowest > 0) add_block(slowest - times.begin());
  }
  return blocks;
}

}  // namespace jaxkern::sm90
