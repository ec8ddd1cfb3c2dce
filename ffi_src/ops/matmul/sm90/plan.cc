// The constants are nanoseconds, fitted to the times of all plans for 146 products on an H100.
#include "ops/matmul/sm90/plan.h"

#include <algorithm>
#include <limits>

namespace jaxkern::sm90 {
namespace {

constexpr int kMaxSplits = 32;

// One step of one block, when `share` of the multiprocessors have a tile.
template <class T, class Tile>
double step_time(const MatmulArgs& args, Plan plan, double share) {
  // Lines that straddle those of the cache cost nearly twice as much.
  const auto box_cost = [](const Matrix& m) { return m.pitch * sizeof(T) % kLineBytes ? 167 : 89; };
  const double real_rows = double(args.out.m) / round_up(args.out.m, Tile::kRows * plan.cluster);
  const double loading = share * Tile::kParts *
                         (Tile::kBoxesDown * real_rows * box_cost(args.a) +
                          Tile::kBoxesAcross * double(box_cost(args.b[0])) / plan.cluster);
  const double multiplying = 85 * Tile::kBoxesDown * Tile::kBoxesAcross * (2 * Tile::kParts - 1);
  if (Tile::kBoxesDown > 1) return std::max(multiplying, loading);
  // With one consumer at work, nothing hides its waits, which are longer in a cluster.
  return std::max(multiplying + 40, loading) * (plan.cluster > 1 ? 1.23 : 1);
}

template <class T, class Tile>
double epilogue_time(const MatmulArgs& args, Plan plan) {
  const double outputs = 1.0 / args.out.sides(), saved = args.out.z[0].data ? 1 : 0;
  const double activating =
      args.out.nonlinearity.activation == Activation::kNone ? 0 : 380 * outputs;
  const double box =
      plan.splits > 1 ? 115 * sizeof(float) : 115 * sizeof(T) * (outputs + saved) + activating;
  return Tile::kBoxesDown * Tile::kBoxesAcross * box;
}

template <class T, class Tile>
double total_time(const MatmulArgs& args, Plan plan, int multiprocessors) {
  const int64_t columns = args.out.n * args.out.sides();
  const int64_t tiles = args.out.batch * plan.splits *
                        ceil_div(args.out.m, Tile::kRows * plan.cluster) *
                        ceil_div(args.out.n, Tile::kColumns / args.out.sides());
  const double waves = ceil_div(tiles, multiprocessors / plan.cluster);
  const double share = tiles * plan.cluster / waves / multiprocessors;
  const double loop = count_steps<T, Tile>(args, plan) * step_time<T, Tile>(args, plan, share);
  const double epilogue = epilogue_time<T, Tile>(args, plan);
  double time = Tile::kPingPong ? waves * std::max(loop, epilogue) + 0.88 * epilogue
                                : waves * (loop + epilogue);

  // Operands that do not fit the L2 cache come at the memory's 3,000 bytes a nanosecond.
  const double bytes = double(sizeof(T)) * args.k * (args.out.m + columns);
  if (bytes > 35e6) time = std::max(time, bytes / 3000);
  if (plan.cluster > 1) time += 970;
  if (plan.splits > 1) time += 1600 + 2.4e-3 * plan.splits * args.out.batch * args.out.m * columns;
  return time;
}

}  // namespace

Plan choose_plan(const MatmulArgs& args, int multiprocessors) {
  const int64_t sums = args.out.batch * args.out.m * args.out.n * args.out.sides();
  const int most_splits = clamp(args.workspace.room<float>() / sums, 1, kMaxSplits);
  Plan best{};
  double least = std::numeric_limits<double>::infinity();
  for_each_tile(args, [&]<class T, class Tile>(int tile) {
    if (args.out.gated() && Tile::kBoxesAcross % 2) return;
    for (const int cluster : {1, 2}) {
      if (Tile::kPingPong && cluster > 1) continue;  // measured slower, whatever the model says
      for (int splits = 1; splits <= most_splits; ++splits) {
        const Plan plan{tile, cluster, splits};
        const double time = total_time<T, Tile>(args, plan, multiprocessors);
        if (time < least) best = plan, least = time;
      }
    }
  });
  return best;
}

}  // namespace jaxkern::sm90
