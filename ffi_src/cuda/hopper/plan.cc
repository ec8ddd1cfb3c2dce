#include "cuda/hopper/plan.h"

#include <algorithm>
#include <limits>

namespace jaxkern::hopper {
namespace {

constexpr int kMaxStretches = 32;

// In nanoseconds, by a model fitted on an H100.
template <class T, class Tile>
double estimate(const MatmulArgs& args, Plan plan, int multiprocessors) {
  const int sides = args.sides();
  const int64_t tiles = args.batch * plan.stretches * ceil_div(args.m, Tile::kRows * plan.cluster) *
                        ceil_div(args.n, Tile::kColumns / sides);
  const double waves = ceil_div(tiles, multiprocessors / plan.cluster);
  const double steps = ceil_div(args.k * sizeof(T), kLineBytes * Tile::kParts * plan.stretches);

  const double multiplying = 76.0 * Tile::kBoxesDown * Tile::kBoxesAcross * (2 * Tile::kParts - 1);
  const double loading = 70.0 * Tile::kParts * (Tile::kBoxesDown + Tile::kBoxesAcross);
  const double step = std::max(multiplying, loading) * (plan.cluster > 1 ? 1 : 1.03);
  const double epilogues = (Tile::kTakesTurns ? 1 : waves) * 600.0 * Tile::kBoxesAcross;
  const double partial_bytes = 8.0 * plan.stretches * args.batch * args.m * args.n * sides;
  return waves * steps * step + epilogues + (plan.cluster > 1 ? 500 : 0) +
         (plan.stretches > 1 ? 2500 + partial_bytes / 4000 : 0);
}

}  // namespace

Plan choose_plan(const MatmulArgs& args, int multiprocessors) {
  const int64_t sums = args.batch * args.m * args.n * args.sides();
  const int most_stretches = clamp(std::ssize(args.workspace) / sums, 1, kMaxStretches);
  Plan best{};
  double least = std::numeric_limits<double>::infinity();
  for_each_tile(args, [&]<class T, class Tile>(int tile) {
    if (args.gated && Tile::kBoxesAcross % 2) return;
    for (const int cluster : {1, 2}) {
      for (int stretches = 1; stretches <= most_stretches; ++stretches) {
        const Plan plan{tile, cluster, stretches};
        const double time = estimate<T, Tile>(args, plan, multiprocessors);
        if (time < least) best = plan, least = time;
      }
    }
  });
  return best;
}

}  // namespace jaxkern::hopper
