#include "ops/depthwise/plan.h"

#include <algorithm>
#include <utility>

namespace jaxkern::depthwise {
namespace {

constexpr int kRound = kWarps * kRun;  // the lines that give each warp one run
// Taller tiles spend less on halos and setup, but then fewer blocks fit a multiprocessor.
constexpr int kForwardLines = 256, kBackwardLines = 192, kMostFastRows = 256;
// The shared memory that every GPU from sm_80 on gives a block, and that Hopper's blocks share.
constexpr int kBlockBytes = 99 << 10, kHopperBytes = 224 << 10;
constexpr int kShortLines = kWarps * 32;  // each lane has the mask of one of its warp's rows
constexpr int kLeastWaves = 2;            // below which tiles get shorter
constexpr int kMostWaves = 8;             // of the backward pass. Each writes partial sums.

int floor_div(int a, int b) { return a / b - (a % b < 0); }

int slice_channels(const DepthwiseArgs& args) { return kRowBytes / size_of(args.dtype); }

Plan describe_window(const DepthwiseArgs& args) {
  const Window& w = args.window;
  Plan plan{};
  plan.taps = w.taps, plan.period = w.stride * w.upsampling, plan.dilation = w.dilation;
  plan.upsamples = w.upsampling > 1, plan.reversed = w.flipped != plan.upsamples;
  plan.offset = plan.upsamples ? (w.taps - 1) * w.dilation - w.before : w.before;
  plan.pitch = w.dilation * args.inputs * size_of(args.dtype);
  plan.halo = (plan.taps - 1) / plan.period;
  const auto& [first, second, third] = args.out.residuals;
  plan.aligned = widest_unit(args.inputs * size_of(args.dtype), args.x.data, args.weights.data,
                             args.out.y.data, first.data, second.data, third.data) == 16;
  plan.slices = Divisor<uint32_t>(ceil_div(args.inputs, slice_channels(args)));
  plan.phases = Divisor<uint32_t>(plan.dilation), plan.by_period = Divisor<uint32_t>(plan.period);
  return plan;
}

// The lines that have a step of that signal, in any phase.
Span lines_of(const Plan& plan, int steps, bool is_fast) {
  const int d = plan.dilation, p = plan.period;
  if (!is_fast) return {0, ceil_div(steps, d)};
  const int first_row = -floor_div((d - 1) * p - plan.offset, d);
  return {floor_div(first_row, p), floor_div(steps - 1 + plan.offset, d * p) + 1};
}

// Cuts `lines` into equal tiles, each of which also computes `extra` lines that it does not own.
void cut(Plan& plan, Span lines, int tallest, int extra, int64_t batch) {
  int most = std::clamp(kMostFastRows / plan.period, 1, tallest);
  if (most % kRound == 0) most = round_up(most + extra - kRound / 2, kRound) - extra;
  const int total = std::max(lines.size(), 1), tiles = ceil_div(total, most);
  plan.owned = {plan.halo, plan.halo + std::min(most, round_up(ceil_div(total, tiles), kRun))};
  plan.first_line = lines.first;
  plan.tiles = Divisor<uint32_t>(tiles);
  const int64_t items = batch * plan.dilation * tiles;
  require(items <= INT32_MAX / 2, "too large: ", items, " tiles");
  plan.items = items;
}

// `make(lines)` plans with tiles of up to that height. This takes the tallest that keeps so many
// blocks on every multiprocessor.
template <class Make>
Plan tallest_plan(int lines, int blocks, int multiprocessors, Make make) {
  for (;; lines -= kRound) {
    const Plan plan = make(lines);
    const bool fits = plan.shared_bytes <= std::min(kHopperBytes / blocks, kBlockBytes);
    const int64_t tiles = int64_t{plan.items} * plan.slices.value();
    if (lines <= kRound || (fits && tiles >= kLeastWaves * blocks * multiprocessors)) return plan;
  }
}

// The most rows that a warp reads past a buffer's end, to fill a run or its share of the taps.
int count_spare_rows(const Plan& plan) {
  const auto missing = [](int count, int unit) { return round_up(count, unit) - count; };
  if (plan.is_short) return 2 * kShortTaps;
  return std::max({missing(plan.owned.size(), kRun), missing(plan.recomputed.size(), kRun),
                   missing(plan.taps, kWarpTaps)});
}

void lay_out(Plan& plan, const DepthwiseArgs& args, int staged_row_bytes, Span y_rows) {
  const int float_row = slice_channels(args) * sizeof(float), rows = plan.taps + kRowsAfterTaps;
  int bytes = rows * float_row;
  const auto take = [&](int size) { return std::exchange(bytes, bytes + size); };
  plan.stagings = take(kRound * staged_row_bytes);
  for (Buffer* buffer : {&plan.x, &plan.y}) {
    const int size = buffer->rows.size();
    buffer->origin = take((size ? size + count_spare_rows(plan) : 0) * kRowBytes) -
                     buffer->rows.first * kRowBytes;
  }
  constexpr int kMaskBytes = sizeof(TapMask);
  plan.dropped_taps =
      take(args.segment_ids ? y_rows.size() * kMaskBytes : 0) - y_rows.first * kMaskBytes;
  plan.shared_bytes = bytes;
}

// The count that should finish first. A block's setup and partial sums cost about one more item.
int choose_splits(const Plan& plan, int64_t most, int slots) {
  const int64_t slices = plan.slices.value();
  const auto time = [&](int splits) {
    return ceil_div(splits * slices, slots) * (ceil_div(plan.items, splits) + 1);
  };
  int best = 1;
  for (int waves = 1; waves <= kMostWaves; ++waves) {
    const int splits = clamp(waves * slots / slices, 1, std::max<int64_t>(most, 1));
    if (time(splits) < time(best)) best = splits;
  }
  return best;
}

}  // namespace

Plan plan_forward(const DepthwiseArgs& args, int multiprocessors) {
  Plan plan = describe_window(args);
  const bool up = plan.upsamples;
  return tallest_plan(kForwardLines, forward_blocks(plan.is_plain()), multiprocessors,
                      [&](int lines) {
                        cut(plan, lines_of(plan, args.y_steps, up), lines, 0, args.batch);
                        plan.x.rows = plan.rows(plan.sources(plan.owned, up), !up);
                        lay_out(plan, args, slice_channels(args) * sizeof(float), plan.owned);
                        return plan;
                      });
}

Plan plan_backward(const DepthwiseCotangentArgs& args, int multiprocessors) {
  Plan plan = describe_window(args);
  plan.aligned &= widest_unit(args.x_cotangent.data) == 16;
  const bool up = plan.upsamples, recomputes = args.out.nonlinearity.activation;
  const Span slow = lines_of(plan, up ? args.x_steps : args.y_steps, false);
  const Span fast = lines_of(plan, up ? args.y_steps : args.x_steps, true);
  plan.is_short = plan.is_plain() && plan.taps <= kShortTaps && recomputes && !args.in.activation &&
                  !args.in.snake.alpha;
  plan.shift = plan.is_short ? 0 : std::clamp(fast.first, 0, plan.halo);
  const Span both{std::min(slow.first, fast.first - plan.shift),
                  std::max(slow.last, fast.last - plan.shift)};
  const int blocks = backward_blocks(plan.is_plain(), args.in.snake.alpha),
            slots = blocks * multiprocessors;
  plan = tallest_plan(
      plan.is_short ? kShortLines : kBackwardLines, blocks, multiprocessors, [&](int lines) {
        cut(plan, both, lines, recomputes * plan.halo * (plan.is_short ? kWarps : 1), args.batch);
        const Span cotangents = plan.sources(plan.owned_of(!up), !up);
        plan.y.rows = plan.rows(cotangents, up);
        if (recomputes) plan.recomputed = cotangents;
        if (recomputes || args.of_weights.data) {
          plan.x.rows = plan.rows(plan.sources(recomputes ? cotangents : plan.owned, up), !up);
        }
        lay_out(plan, args, kRowBytes, plan.y.rows);
        return plan;
      });

  // At the end, the warps' sums take the place of all that.
  const int warp_sums = (kWarpTaps + kRowsAfterTaps) * slice_channels(args);
  plan.shared_bytes = std::max<int>(plan.shared_bytes, kWarps * warp_sums * sizeof(float));
  const int64_t room = args.workspace.room<float>() / ((plan.taps + kRowsAfterTaps) * args.inputs);
  plan.splits = args.has_sums() ? choose_splits(plan, std::min<int64_t>(room, plan.items), slots)
                                : std::max(plan.items, 1);
  plan.tap_warps = Divisor<uint32_t>(ceil_div(plan.taps, kWarpTaps));
  plan.warp_lines = ceil_div(plan.owned.size(), kWarps / int(plan.tap_warps.value()));
  return plan;
}

}  // namespace jaxkern::depthwise
