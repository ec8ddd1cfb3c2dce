// The backward pass of a short filter with an activation, as language models have.
//
// With so few taps, backward.cu's three passes over a tile would spend more on moving rows than on
// multiplying them. Here a warp goes down its share of the rows once, with all that it needs in
// registers. At each it computes z again, takes the slope, and adds to both gradients.
#pragma once

#include "ops/depthwise/sums.cuh"

namespace jaxkern::depthwise {

template <class T, class Activate>
__device__ __forceinline__ void sweep_rows(const DepthwiseCotangentArgs& args,
                                           const PlainPlan& plan, const Shared<T, T>& shared,
                                           const Tile<T>& tile, WarpSums<T>& sums,
                                           Activate activate) {
  static_assert(kShortTaps == kWarpRows,
                "each turn of the window gives every lane a chunk to store");
  const int first_owned = plan.owned.first + warp() * plan.warp_lines,
            first = first_owned - plan.halo;
  const int last = min(first_owned + plan.warp_lines, plan.owned.last);
  if (first_owned >= last) return;

  // Lane r says what row `first + r` skips: its links to x, then its terms of the parameters' sums.
  constexpr unsigned kAllTaps = (1 << kShortTaps) - 1;
  const int mine = first + lane();
  const unsigned kept = __shfl_sync(kWholeWarp, tile.y.kept, 0);
  unsigned dropped = kAllTaps;
  if (mine < last && unsigned(mine - tile.y.begin) < kept) {
    dropped = (kAllTaps << plan.taps & kAllTaps) |
              (plan.all_dropped_taps ? shared.dropped_taps[mine] : 0);
  }
  const bool is_owned = first_owned <= mine && mine < last;
  const unsigned skips = dropped | (is_owned ? dropped : 2 * kAllTaps + 1) << kShortTaps;

  // Tap j joins the current row of y to x[j], whose cotangent so far is dx[j]. Both rotate.
  Word<T> weights[kShortTaps], x[kShortTaps], dx[kShortTaps] = {};
  const Word<T> bias = read_word(shared.parameters[kBiasRow]);
#pragma unroll
  for (int j = 0; j < kShortTaps; ++j) weights[j] = read_word(shared.weights[j]);
#pragma unroll
  for (int j = 0; j < kShortTaps - 1; ++j) x[j] = read_word(shared.x[first + j]);

#pragma unroll 1
  for (int row = first; row < last; row += kShortTaps) {
#pragma unroll
    for (int i = 0; i < kShortTaps; ++i) {
      const unsigned mask = __shfl_sync(kWholeWarp, skips, row - first + i);
      const auto turned = [&](int j) { return (i + j) % kShortTaps; };
      x[turned(kShortTaps - 1)] = read_word((shared.x + row)[i + kShortTaps - 1]);
      Word<T> z = bias, dz = read_word((shared.y + row)[i]);
#pragma unroll
      for (int j = 0; j < kShortTaps; ++j) {
        if (!(mask >> j & 1)) add_product<T>(z, weights[j], x[turned(j)]);
      }
      for_each_element<Word<T>>([&](int e) { dz[e] *= activate(z[e]).slope; });
#pragma unroll
      for (int j = 0; j < kShortTaps; ++j) {
        if (!(mask >> j & 1)) add_product<T>(dx[turned(j)], weights[j], dz);
        if (!(mask >> (kShortTaps + j) & 1)) sums.add_to_tap(j, x[turned(j)], dz);
      }
      if (!(mask >> 2 * kShortTaps)) sums.add_to_bias(dz);
      for_each_element<Word<T>>([&](int e) { dx[i][e] *= args.out.scale; });
      write_word(shared.staging[i], dx[i]);
      dx[i] = {};
    }
    __syncwarp();
    const int finished = row + lane() / kRowChunks;
    if (args.x_cotangent.data && first_owned <= finished && finished < last) {
      tile.x.store(args.x_cotangent, finished, chunk_of(shared.staging[finished - row]));
    }
    __syncwarp();
  }
}

}  // namespace jaxkern::depthwise
