// Lets test_plan.py ask the Hopper product's planner, which runs on the host.
#include <span>

#include "ops/matmul/sm90/plan.h"

using namespace jaxkern;

// For a product of [m, k] by [k, n], writes 6 numbers for each launch: the part's m and n, and its
// plan's fields. Returns the number of launches. Nothing is read through the pointers.
extern "C" [[gnu::visibility("default")]] int plan_product(int64_t m, int64_t k, int64_t n,
                                                           bool is_float, bool highest,
                                                           bool activated, bool gated,
                                                           bool b_transposed, int64_t room,
                                                           int64_t* written) {
  constexpr int kMultiprocessors = 132;
  void* const somewhere = reinterpret_cast<void*>(1 << 20);
  const MatmulArgs args{
      .dtype = is_float ? DType::kFloat32 : DType::kBFloat16,
      .highest_precision = highest,
      .b_transposed = b_transposed,
      .k = k,
      .a = {somewhere, k},
      .b = {{somewhere, b_transposed ? k : n * (1 + gated)}},
      .out = {.batch = 1,
              .m = m,
              .n = n,
              .nonlinearity = {activated ? Activation::kRelu : Activation::kNone, gated},
              .float_result = is_float,
              .y = {somewhere, n}},
      .workspace = {somewhere, room * 4}};

  const auto peeled = sm90::peel_remainder(args, kMultiprocessors);
  const auto parts = peeled ? std::span<const MatmulArgs>(*peeled) : std::span(&args, 1);
  for (const MatmulArgs& part : parts) {
    const sm90::Plan plan = sm90::choose_plan(part, *sm90::plan_copies(part), kMultiprocessors);
    for (int64_t field : std::array<int64_t, 6>{part.out.m, part.out.n, plan.tile, plan.splits,
                                                plan.cluster, plan.thin_edge}) {
      *written++ = field;
    }
  }
  return parts.size();
}
