// A model of the kernel's time. Its terms were fitted to the times of all plans for 2,000 products
// of random sizes and alignments on an H200, and those for memory and power to an H100. For 1,000
// products on that, its choice was on average 1.8% slower than the best.
#include "ops/matmul/sm90/plan.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <span>
#include <tuple>

namespace jaxkern::sm90 {
namespace {

constexpr int kMaxSplits = 32;
constexpr int kMostThinWaves = 16;  // with more, thin tiles cost more than the wave that they save

// What the start of an operand's lines does to the time of loading one of its boxes.
struct BoxLoad {
  double aligned, mid_line, mid_sector;

  double operator()(const Matrix& matrix, int element_bytes) const {
    const int64_t pitch = matrix.pitch * element_bytes;
    return pitch % kSectorBytes ? mid_sector : pitch % kLineBytes ? mid_line : aligned;
  }
};

// In nanoseconds, unless they are shares.
namespace cost {
// Of a step. Neighbouring blocks share b, so an aligned box of that is the cheaper.
constexpr BoxLoad kLoadA{94, 103, 151}, kLoadB{35, 92, 148};
constexpr double kMulticastShare = 0.435;  // of b's load, for each block of a cluster
constexpr double kLoneShare = 0.5;         // of a load, which it takes even on an idle GPU
constexpr double kZeroFill = 115;          // more for a box that is partly past its lines' end
constexpr double kProduct = 73;            // of one box by another
constexpr double kLoneWait = 16, kClusterWait = 49;  // which a second consumer would hide

// Of a box's epilogue. The two that move data are for each byte of an element.
constexpr double kStaging = 392, kActivation = 146, kStore = 36, kResidual = 236;
constexpr double kDeferredShare = 0.86;

// Of a tile.
constexpr double kTileStart = 624;
constexpr double kThinShare = 0.5;

// Ping-pong tiles draw the most power, since they never pause and load the most for each product.
// The chip slows down by up to these shares as a launch of them goes on, unless they pause to save
// z.
constexpr double kThrottled = 0.11, kThrottledCluster = 0.04, kHeating = 140e3;

// Of a launch.
constexpr double kLaunch = 1050, kFirstBox = 166, kClusterLaunch = 757;
constexpr double kReduction = 1650, kPartialSum = 1.7e-3;
constexpr double kCopies = 570, kCopiedElement = 2.4e-3;
constexpr double kCachedBytes = 40e6, kByte = 1 / 3000.0;  // an H100's L2 cache and memory
constexpr double kSecondLaunch = 3000;                     // between two, and for the model's error
}  // namespace cost

// Nearly the larger of two times that overlap, but more where they are close.
double overlapped(double first, double second) {
  return std::cbrt(first * first * first + second * second * second);
}

// One step of one block, when `share` of the multiprocessors have a tile.
template <class T, class Tile>
double step_time(const MatmulArgs& args, int cluster, double share) {
  const Epilogue& out = args.out;
  const auto& [down, across] =
      Tile::kIsSwapped ? std::tie(args.b[0], args.a) : std::tie(args.a, args.b[0]);
  const double filled = Tile::kIsSwapped ? 1 : std::min(1.0, double(out.m) / kBox);
  const double a = Tile::kBoxesDown * filled * cost::kLoadA(down, sizeof(T));
  const double b = Tile::kBoxesAcross * cost::kLoadB(across, sizeof(T)) *
                   (cluster > 1 ? cost::kMulticastShare : 1);
  const bool a_is_short = args.a_transposed && out.m < kBox;
  const bool b_is_short = !Tile::kIsSwapped && !args.b_transposed && out.n < kBox;
  const double zeros =
      cost::kZeroFill * (a_is_short + b_is_short * double(Tile::kBoxesAcross) / cluster);
  const double loading = Tile::kLines * (std::lerp(cost::kLoneShare, 1.0, share) * (a + b) + zeros);

  const int products = Tile::kBoxesDown * Tile::kBoxesAcross * (Tile::k3xTf32 ? 3 : Tile::kLines);
  const double waiting =
      Tile::kBoxesDown > 1 ? 0 : cost::kLoneWait + cost::kClusterWait * (cluster - 1);
  return overlapped(loading, cost::kProduct * products + waiting);
}

template <class T, class Tile>
double epilogue_time(const Epilogue& out, Plan plan, double share) {
  const double staging = cost::kStaging / Tile::kBoxesDown, storing = cost::kStore * share;
  const double stored = 1 + (out.z[0].data ? out.sides() : 0);
  const double moving =
      sizeof(T) * (storing * stored + cost::kResidual * share * out.residual_count);
  const double activating =
      out.nonlinearity.activation == Activation::kNone ? 0 : cost::kActivation;
  const double box = plan.splits > 1 ? staging + storing * sizeof(float)
                                     : (staging * stored + moving + activating) / out.sides();
  return Tile::kBoxesDown * Tile::kBoxesAcross * box;
}

// How long the busiest multiprocessor works, in whole tiles, and the share of them that is at work.
struct Waves {
  double count, share;
};

template <class Tile>
Waves count_waves(const Epilogue& out, Plan plan, int multiprocessors) {
  const auto [rows, columns] = tiled_shape<Tile>(out);
  const int64_t clusters = multiprocessors / plan.cluster;
  const int64_t down = out.batch * plan.splits * ceil_div(rows, Tile::kRows * plan.cluster);
  const int64_t thin = down * plan.thin_edge;
  const int64_t whole = down * ceil_div(columns, Tile::kColumns / out.sides()) - thin;
  const int64_t waves = ceil_div(whole, clusters), idle = waves * clusters - whole;
  // A cluster that the last wave leaves idle has time for two thin tiles.
  const int64_t later = thin <= 2 * idle ? 0 : ceil_div(thin - idle, clusters);
  return {waves + cost::kThinShare * later,
          std::min(1.0, (whole + cost::kThinShare * thin) / (waves * clusters))};
}

template <class T, class Tile>
double total_time(const MatmulArgs& args, Plan plan, int multiprocessors) {
  const Epilogue& out = args.out;
  const auto [waves, share] = count_waves<Tile>(out, plan, multiprocessors);
  const double loop =
      count_steps<T, Tile>(args, plan) * step_time<T, Tile>(args, plan.cluster, share);
  const double epilogue = epilogue_time<T, Tile>(out, plan, share);
  double time = Tile::kPingPong ? waves * overlapped(loop, epilogue) + epilogue
                : Tile::kIsDeferred
                    ? waves * (cost::kTileStart + overlapped(loop, cost::kDeferredShare * epilogue))
                    : waves * (cost::kTileStart + loop + epilogue);
  // The first tile's loop overlaps no epilogue. That matters where one is long, as it is to save z.
  if (Tile::kPingPong && out.z[0].data) time -= overlapped(loop, epilogue) - loop;

  // Thin tiles come too late to find a in the cache.
  const double width = out.n * out.sides(),
               operands = args.k * (out.m * (1.0 + plan.thin_edge) + width);
  const double results = out.m * (out.n * (1.0 + out.residual_count) + (out.z[0].data ? width : 0));
  const double bytes = sizeof(T) * (operands + results);
  if (bytes > cost::kCachedBytes) time = overlapped(time, bytes * cost::kByte);
  if (Tile::kPingPong && !out.z[0].data) {
    const double most = plan.cluster > 1 ? cost::kThrottledCluster : cost::kThrottled;
    time *= 1 + most * std::min(1.0, time / cost::kHeating);
  }

  time += cost::kLaunch + cost::kClusterLaunch * (plan.cluster - 1) +
          cost::kFirstBox * Tile::kLines * (Tile::kBoxesDown + Tile::kBoxesAcross);
  if (plan.splits == 1) return time;
  return time + cost::kReduction + cost::kPartialSum * plan.splits * out.batch * out.m * width;
}

double copying_time(const Copies& copies) {
  double time = copies.count ? cost::kCopies : 0;
  for (const Copy& copy : std::span(copies.each, copies.count)) {
    time += cost::kCopiedElement * copy.entries * copy.rows * copies.k;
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

// Calls `f(plan, time)` for each plan that can run.
template <class F>
void for_each_plan(const MatmulArgs& args, const CopiedProduct& copied, int multiprocessors, F f) {
  const Epilogue& out = args.out;
  const int64_t sums = out.batch * out.m * out.n * out.sides();
  const int most_splits = clamp(copied.args.workspace.room<float>() / sums, 1, kMaxSplits);
  for_each_tile(args, [&]<class T, class Tile>(int tile) {
    if (!can_run<Tile>(args)) return;
    const auto consider = [&](Plan plan) {
      f(plan, Tile::kIsSwapped ? total_time<T, Tile>(args, plan, multiprocessors)
                               : copying_time(copied.copies) +
                                     total_time<T, Tile>(copied.args, plan, multiprocessors));
    };
    const int64_t edge = out.n > Tile::kColumns ? out.n % Tile::kColumns : 0;
    const bool has_thin_edge = Tile::kMayBeThin && !out.gated() && 0 < edge && edge <= kBox;
    // A cluster's blocks wait for each other, which loses where memory sets the pace: while they
    // save z, and in the long, split sum of a weight's gradient.
    const bool may_cluster =
        tiled_shape<Tile>(out).rows > Tile::kRows && !(Tile::kPingPong && out.z[0].data);
    for (int cluster = 1; cluster <= 1 + may_cluster; ++cluster) {
      const bool may_split = !Tile::kIsDeferred && !(cluster > 1 && args.a_transposed);
      for (int splits = 1; splits <= (may_split ? most_splits : 1); ++splits) {
        consider({tile, splits, cluster, false});
      }
      const Plan thin{tile, 1, cluster, true};
      if (has_thin_edge && count_waves<Tile>(out, thin, multiprocessors).count <= kMostThinWaves)
        consider(thin);
    }
  });
}

struct Estimate {
  Plan plan{};
  double time = std::numeric_limits<double>::infinity();
};

Estimate fastest(const MatmulArgs& args, const CopiedProduct& copied, int multiprocessors) {
  Estimate best;
  for_each_plan(args, copied, multiprocessors, [&](Plan plan, double time) {
    if (time < best.time) best = {plan, time};
  });
  return best;
}

// The part of a 16-bit product that has the result's rows and columns from these on.
MatmulArgs starting_at(MatmulArgs args, int64_t row, int64_t column) {
  Epilogue& out = args.out;
  const auto skip = [](Matrix& matrix, int64_t lines, int64_t columns, bool is_float = false) {
    if (!matrix.data) return;
    matrix.data =
        static_cast<char*>(matrix.data) + (lines * matrix.pitch + columns) * (is_float ? 4 : 2);
  };
  args.a_transposed ? skip(args.a, 0, row) : skip(args.a, row, 0);
  for (Matrix& b : args.b) args.b_transposed ? skip(b, column, 0) : skip(b, 0, column);
  for (Matrix& bias : out.bias) skip(bias, 0, column, out.float_bias);
  for (Matrix* result : {&out.y, &out.z[0], &out.z[1], &out.residuals[0]}) {
    skip(*result, row, column, out.float_result);
  }
  out.m -= row, out.n -= column;
  return args;
}

}  // namespace

Plan choose_plan(const MatmulArgs& args, const CopiedProduct& copied, int multiprocessors) {
  return fastest(args, copied, multiprocessors).plan;
}

std::optional<std::array<MatmulArgs, 2>> peel_remainder(const MatmulArgs& args,
                                                        int multiprocessors) {
  const Epilogue& out = args.out;
  // The bulk is in the largest tiles, which a cluster takes two at a time.
  const int64_t rows = 2 * LargeTile::kRows, columns = LargeTile::kColumns / out.sides();
  const int64_t down = ceil_div(out.m, rows), across = ceil_div(out.n, columns);
  const int64_t wave = multiprocessors / 2, filled = out.batch * down * across / wave * wave;
  if (args.dtype == DType::kFloat32 || filled == 0) return {};  // float32 would be copied twice

  const auto time = [&](const MatmulArgs& part) {
    return fastest(part, *plan_copies(part), multiprocessors).time;
  };
  std::optional<std::array<MatmulArgs, 2>> best;
  double least = time(args);
  const auto consider = [&](int64_t row, int64_t column) {
    if (row + column == 0 || row >= out.m || column >= out.n) return;
    MatmulArgs bulk = args;
    row ? bulk.out.m = row : bulk.out.n = column;
    const MatmulArgs remainder = starting_at(args, row, column);
    const double both = time(bulk) + time(remainder) + cost::kSecondLaunch;
    if (both < least) best = {bulk, remainder}, least = both;
  };
  consider(filled / (out.batch * across) * rows, 0);
  consider(0, filled / (out.batch * down) * columns);
  return best;
}

}  // namespace jaxkern::sm90
