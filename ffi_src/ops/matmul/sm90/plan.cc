// The constants are nanoseconds, fitted to the times of all plans for 700 products on an H100. On
// 700 others, the chosen plan was on average 1.6% slower than the best.
#include "ops/matmul/sm90/plan.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <span>

namespace jaxkern::sm90 {
namespace {

constexpr int kMaxSplits = 32;

// Nearly the larger of two times that overlap, but more where they are close.
double overlapped(double first, double second) {
  return std::cbrt(first * first * first + second * second * second);
}

// One step of one block, when `share` of the multiprocessors have a tile.
template <class T, class Tile>
double step_time(const MatmulArgs& args, double share) {
  // Lines that straddle those of the cache cost more. So do a's, since neighbouring blocks share b.
  const auto straddling = [](const Matrix& m) {
    return m.pitch * sizeof(T) % kLineBytes ? 1.2 : 1;
  };
  const double filled = Tile::kIsSwapped ? 1 : std::min(1.0, double(args.out.m) / kBox);
  const double a = 120 * filled * straddling(Tile::kIsSwapped ? args.b[0] : args.a);
  const double b = 40 * straddling(Tile::kIsSwapped ? args.a : args.b[0]);
  const double loading = share * Tile::kLines * (Tile::kBoxesDown * a + Tile::kBoxesAcross * b);
  const int products = Tile::kBoxesDown * Tile::kBoxesAcross * (Tile::k3xTf32 ? 3 : Tile::kLines);
  // With one consumer at work, nothing hides its waits.
  return overlapped(loading, 75 * products + (Tile::kBoxesDown == 1 ? 33 : 0));
}

template <class T, class Tile>
double epilogue_time(const Epilogue& out, Plan plan, double share) {
  const double waiting = 370.0 / Tile::kBoxesDown, storing = 36 * share;
  const double saved = out.z[0].data ? out.sides() : 0;
  const double moving = sizeof(T) * (storing * (1 + saved) + 160 * share * out.residual_count);
  const double activating = out.nonlinearity.activation == Activation::kNone ? 0 : 280;
  const double box = plan.splits > 1 ? waiting + storing * sizeof(float)
                                     : (waiting * (1 + saved) + moving + activating) / out.sides();
  return Tile::kBoxesDown * Tile::kBoxesAcross * box;
}

template <class T, class Tile>
double total_time(const MatmulArgs& args, Plan plan, int multiprocessors) {
  const Epilogue& out = args.out;
  const auto [rows, columns] = tiled_shape<Tile>(out);
  const int64_t tiles = out.batch * plan.splits * ceil_div(rows, Tile::kRows) *
                        ceil_div(columns, Tile::kColumns / out.sides());
  const double waves = ceil_div(tiles, multiprocessors), share = tiles / waves / multiprocessors;
  const double loop = count_steps<T, Tile>(args, plan) * step_time<T, Tile>(args, share);
  const double epilogue = epilogue_time<T, Tile>(out, plan, share);
  const double rounding = 120 * Tile::kBoxesDown * Tile::kBoxesAcross, starting = 280;
  double time = Tile::kPingPong     ? waves * std::max(loop, epilogue) + epilogue
                : Tile::kIsDeferred ? waves * (starting + std::max(loop + rounding, epilogue))
                                    : waves * (starting + loop + epilogue);

  // What does not fit the L2 cache moves at the memory's 2,800 bytes a nanosecond.
  const double width = out.n * out.sides(), results = out.n * (1 + out.residual_count);
  const double bytes = sizeof(T) * (args.k * (out.m + width) + out.m * results);
  if (bytes > 35e6) time = overlapped(time, bytes / 2800);
  time += 170 * Tile::kLines * (Tile::kBoxesDown + Tile::kBoxesAcross);  // the first stage's loads
  return plan.splits > 1 ? time + 2000 + 1.6e-3 * plan.splits * out.batch * out.m * width : time;
}

double copying_time(const Copies& copies) {
  double time = copies.count ? 1200 : 0;
  for (const Copy& copy : std::span(copies.each, copies.count)) {
    time += 2.4e-3 * copy.entries * copy.rows * copies.k;
  }
  return time;
}

template <class Tile>
bool can_run(const MatmulArgs& args) {
  const Epilogue& out = args.out;
  if (Tile::kIsDeferred) return out.is_linear() && !out.float_result;
  if (Tile::kIsSwapped) return !out.gated() && !args.a_transposed && !args.b_transposed;
  return !out.gated() || Tile::kBoxesAcross % 2 == 0;
}

}  // namespace

Plan choose_plan(const MatmulArgs& args, const CopiedProduct& copied, int multiprocessors) {
  const int64_t sums = args.out.batch * args.out.m * args.out.n * args.out.sides();
  const int most_splits = clamp(copied.args.workspace.room<float>() / sums, 1, kMaxSplits);
  Plan best{};
  double least = std::numeric_limits<double>::infinity();
  for_each_tile(args, [&]<class T, class Tile>(int tile) {
    if (!can_run<Tile>(args)) return;
    const double copying = Tile::kIsSwapped ? 0 : copying_time(copied.copies);
    for (int splits = 1; splits <= (Tile::kIsDeferred ? 1 : most_splits); ++splits) {
      const Plan plan{tile, splits};
      const MatmulArgs& read = Tile::kIsSwapped ? args : copied.args;
      const double time = copying + total_time<T, Tile>(read, plan, multiprocessors);
      if (time < least) best = plan, least = time;
    }
  });
  return best;
}

}  // namespace jaxkern::sm90
