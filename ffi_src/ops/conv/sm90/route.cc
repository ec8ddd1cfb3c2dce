#include "ops/conv/sm90/route.h"

namespace jaxkern::sm90 {
namespace {

// The kernel for long clips overlaps one tile with the next, so it wins once its tiles have work
// for this share of their rows, in this share of the GPU.
constexpr double kWellFilled = 0.8;
constexpr double kLaunchCycles = 4000;  // that either kernel takes with nothing to do

// Nothing hides the first stage's activation. That matters only beside a plan for short clips.
double estimate_start(const ConvArgs& args, const ForwardPlan& plan) {
  const int activators = count_activators(kForwardTiles[plan.tile], args.out.is_linear());
  return plan.signal.stage_bytes / kLineBytes * activating_cycles(args.in, std::max(activators, 1));
}

double filled_share(const ConvArgs& args, const ForwardPlan& plan, int multiprocessors) {
  const TileShape tile = kForwardTiles[plan.tile];
  const int64_t slots = round_up(count_tiles(args, tile), multiprocessors);
  return double(args.batch * args.y_steps * ceil_div(args.outputs, tile.columns)) /
         (slots * tile.rows());
}

// A wide window on a very short clip has taps that meet only the padding.
ConvArgs without_idle_taps(ConvArgs args) {
  Window& w = args.window;
  const int64_t first =
      ceil_div(std::max<int64_t>(w.before - (args.y_steps - 1) * w.stride, 0), w.dilation);
  const int64_t last =
      std::min((w.before + (args.x_steps - 1) * w.upsampling) / w.dilation, w.taps - 1);
  if (first > last) return args;
  const int64_t skipped = w.flipped ? w.taps - 1 - last : first;
  args.weights.data = args.weights.at<char>(skipped * element_bytes(args), 0, 0);
  w.taps = last - first + 1, w.before -= first * w.dilation;
  return args;
}

// A layer of one tap joins no steps. So its clips, if they lie end to end, fill tiles as one does.
ConvArgs as_one_clip(ConvArgs args) {
  const Window& w = args.window;
  Epilogue& out = args.out;
  const int64_t steps = args.batch * args.y_steps;
  auto& [first, second, third] = out.residuals;
  const std::array signals{&args.x, &args.slope.primal, &out.y, &out.z[0], &first, &second, &third};
  const auto is_dense = [&](const Matrix* signal) {
    return !signal->data || signal->batch_stride == args.y_steps * signal->pitch;
  };
  const bool is_pointwise =
      w.taps * w.stride * w.upsampling == 1 && !w.before && args.x_steps == args.y_steps;
  if (!is_pointwise || args.in.lengths || out.lengths || steps >= 1 << 30 ||
      !std::ranges::all_of(signals, is_dense)) {
    return args;
  }
  args.batch = out.batch = 1, args.x_steps = args.y_steps = out.m = steps;
  for (Matrix* signal : signals) signal->batch_stride = 0;
  return args;
}

}  // namespace

std::vector<Launch> plan_launches(std::span<const ConvArgs> given, int multiprocessors) {
  std::vector<ConvArgs> layers(given.size());
  std::ranges::transform(given, layers.begin(),
                         [](const ConvArgs& args) { return as_one_clip(without_idle_taps(args)); });
  std::vector<Launch> launches;
  double total = 0;
  for (const ConvArgs& args : layers) {
    if (const auto few_rows = choose_few_rows_plan(args, multiprocessors)) {
      launches.push_back({{args}, *few_rows});
      total += kLaunchCycles / 2;
      continue;
    }
    const ForwardPlan plan = choose_forward_plan(args, multiprocessors);
    double time = estimate_start(args, plan) + estimate_time(args, plan, multiprocessors);
    launches.push_back({{args}, plan});
    if (filled_share(args, plan, multiprocessors) < kWellFilled) {
      const ShortPlan other = choose_short_plan({&args, 1}, multiprocessors);
      const double other_time = estimate_time({&args, 1}, other, multiprocessors);
      if (other_time < time) launches.back().plan = other, time = other_time;
    }
    total += kLaunchCycles + time;
  }

  const auto is_alike = [&](const ConvArgs& args) { return args.dtype == layers[0].dtype; };
  if (layers.size() == 1 || !std::ranges::all_of(layers, is_alike)) return launches;
  std::ranges::stable_sort(layers, std::greater{}, [](const ConvArgs& args) {
    return args.window.taps * args.group_inputs() / args.window.upsampling;
  });
  const ShortPlan together = choose_short_plan(layers, multiprocessors);
  const bool is_faster = kLaunchCycles + estimate_time(layers, together, multiprocessors) < total;
  return is_faster ? std::vector<Launch>{{layers, together}} : launches;
}

}  // namespace jaxkern::sm90
