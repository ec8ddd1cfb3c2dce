// Lets test_conv_plan.py ask the convolutions' planners for Hopper, which run on the host.
#include "ops/conv/sm90/anti_alias_plan.h"
#include "ops/conv/sm90/gradient_plan.h"
#include "ops/conv/sm90/route.h"
#include "ops/conv/sm90/unit_plan.h"

using namespace jaxkern;
using namespace sm90;

#define EXPORTED extern "C" [[gnu::visibility("default")]]

namespace {

constexpr int kMultiprocessors = 132;
void* const kSomewhere = reinterpret_cast<void*>(1 << 20);  // nothing is read through it

// The test's `Layer`. It has "SAME" padding.
struct Sizes {
  int64_t batch, steps, inputs, outputs, taps, dilation, stride, upsampling;
  int64_t is_float, has_snake, is_activated, has_residual;

  Convolution convolution() const {
    const Window window{taps, stride, upsampling, dilation, (taps - 1) * dilation / 2, false};
    return {is_float ? DType::kFloat32 : DType::kBFloat16, window, batch,   steps,
            ceil_div(steps * upsampling, stride),          inputs, outputs, {}};
  }

  ConvArgs args() const {
    ConvArgs args{
        convolution(), {kSomewhere, outputs, inputs * outputs}, bool(is_float), {}, {}, {}};
    if (has_snake) args.in.snake.alpha = static_cast<float*>(kSomewhere);
    if (is_activated) args.out.nonlinearity.activation = Activation::kRelu;
    args.out.y = {kSomewhere, outputs, args.y_steps * outputs}, args.out.float_result = is_float;
    args.out.residual_count = has_residual;
    return args;
  }
};

int64_t* write(int64_t* to, std::initializer_list<int64_t> fields) {
  return std::ranges::copy(fields, to).out;
}

}  // namespace

// Writes the test's `Tiling` for each layer, in the order that they start. Returns the launches.
EXPORTED int plan_layers(const Sizes* sizes, int count, int64_t* to) {
  std::vector<ConvArgs> members;
  for (const Sizes& each : std::span(sizes, count)) members.push_back(each.args());
  const auto launches = plan_launches(members, kMultiprocessors);
  for (const auto& [layers, either] : launches) {
    if (const auto* plan = std::get_if<ForwardPlan>(&either)) {
      to = write(to, {false, plan->tile, 1, 1, plan->rows, plan->rows, layers[0].window.taps,
                      plan->signal_box_lines,
                      std::min(plan->signal.stages, plan->weights.stages + plan->resident),
                      plan->shared_bytes()});
      continue;
    }
    if (std::holds_alternative<FewRowsPlan>(either)) {  // which has no ring to overflow
      to = write(to, {false, -1 - std::get<FewRowsPlan>(either).tile, 1, 1, 1, 1, 1, 1, 2, 0});
      continue;
    }
    const auto& plan = std::get<ShortPlan>(either);
    for (size_t member = 0; member < layers.size(); ++member) {
      const ShortLayout& layout = plan.layouts[member];
      to = write(to, {true, plan.tile, plan.splits, layout.clips, layout.steps,
                      kShortTiles[plan.tile].rows(), layout.taps.count, layout.box_steps,
                      std::min(layout.signal.stages, layout.weights.stages), plan.shared_bytes()});
    }
  }
  return launches.size();
}

EXPORTED void plan_gradient(const Sizes* sizes, int64_t* to) {
  const WeightGradientArgs args{
      sizes->convolution(),   {}, {}, false, static_cast<float*>(kSomewhere),
      {kSomewhere, 80 << 20}, {}};
  const GradientPlan plan = choose_gradient_plan(args, kMultiprocessors);
  write(to, {false, plan.tile, plan.splits, plan.clips, plan.steps(), plan.lines, plan.taps.count,
             plan.window_lines / plan.clips, plan.ring.stages, plan.shared_bytes()});
}

// For two layers.
EXPORTED int count_unit_bytes(const Sizes* sizes) {
  return plan_residual_unit({sizes[0].args(), sizes[1].args()}).shared_bytes();
}

EXPORTED void share_anti_alias_blocks(const Sizes* sizes, int count, int64_t* to) {
  std::vector<AntiAliasConvArgs> members;
  for (const Sizes& each : std::span(sizes, count)) {
    const PackedWeights weights{kSomewhere, int(each.taps * each.inputs / 8), int(each.outputs), 8};
    members.push_back({each.convolution(), weights, {}, {}, {}});
  }
  std::ranges::copy(share_blocks(members, kMultiprocessors), to);
}
