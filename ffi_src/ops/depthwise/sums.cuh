// The parameters' gradients. Each warp keeps its sums in registers through all of a block's tiles.
// The block then adds up its warps, and a second kernel the blocks, always in the same order.
#pragma once

#include "ops/depthwise/filter.cuh"

namespace jaxkern::depthwise {

template <class T>
class WarpSums {
 public:
  // The warps take kWarpTaps taps each. Where several have the same taps, they share the lines.
  __device__ __forceinline__ void add_weights(const auto& plan, const Shared<T, T>& shared) {
    const auto [part, index] = plan.tap_warps.divide(warp());
    const int first = plan.owned.first + part * plan.warp_lines;
    const int lines = min(plan.owned.last - first, plan.warp_lines);
    if (lines <= 0) return;
    const Row<T>* const slow = (plan.upsamples ? shared.x : shared.y) + first;
    const Row<T>* const fast =
        (plan.upsamples ? shared.y : shared.x) + first * plan.period + index * kWarpTaps;

    const auto none = [](int) { return 0u; };
    if (plan.period > 1) {
      correlate_strided(slow, fast, lines, plan.period);
    } else if (shared.drops_any(plan, {first, first + lines})) {
      const auto* const bytes = reinterpret_cast<const uint8_t*>(shared.dropped_taps + first);
      correlate<kWarpTaps>(slow, fast, lines,
                           [&](int i) { return bytes[i * sizeof(TapMask) + index]; });
    } else if (plan.taps <= kWarpTaps / 2) {
      correlate<kWarpTaps / 2>(slow, fast, lines, none);
    } else {
      correlate<kWarpTaps>(slow, fast, lines, none);
    }
  }

  __device__ __forceinline__ void add_bias(const Row<T>* cotangents, Span rows) {
#pragma unroll 4
    for (int row = rows.first + warp(); row < rows.last; row += kWarps)
      add_to_bias(read_word(cotangents[row]));
  }

  __device__ __forceinline__ void add_to_tap(int tap, Word<T> x, Word<T> cotangent) {
    add_product<T>(weights_[tap], x, cotangent);
  }

  __device__ __forceinline__ void add_to_bias(Word<T> cotangent) {
    for_each_element<Word<T>>([&](int i) { rows_[kBiasRow][i] += cotangent[i]; });
  }

  // Four lanes have terms for the same chunk. Each keeps the total of one of its four words.
  __device__ __forceinline__ void add_chunk(ParameterRow row, Chunk<T> terms) {
#pragma unroll
    for (int half = Chunk<T>::kSize / 2, bit = kWarp / 2; bit >= kRowChunks; half /= 2, bit /= 2) {
      const bool is_upper = lane() & bit;
#pragma unroll
      for (int i = 0; i < Chunk<T>::kSize / 2; ++i) {
        if (i >= half) break;
        const float kept = is_upper ? terms[half + i] : terms[i],
                    given = is_upper ? terms[i] : terms[half + i];
        terms[i] = kept + __shfl_xor_sync(kWholeWarp, given, bit);
      }
    }
    for_each_element<Word<T>>([&](int i) { rows_[row][i] += terms[i]; });
  }

  // Writes the block's `[taps + kRowsAfterTaps, channels]`. It overwrites all shared memory.
  __device__ __forceinline__ void store(float* to, const DepthwiseArgs& args, const Plan& plan,
                                        int slice, Row<T, float>* shared) const {
    constexpr int kRows = kWarpTaps + kRowsAfterTaps;
    Row<T, float>* const mine = shared + warp() * kRows;
#pragma unroll
    for (int j = 0; j < kWarpTaps; ++j) write_word(mine[j], weights_[j]);
    const int chunk_word = chunk_column() * kWarpRows + lane() / kRowChunks;
#pragma unroll
    for (int row = 0; row < kRowsAfterTaps; ++row) {
      write_word(mine[kWarpTaps + row], rows_[row], row == kBiasRow ? lane() : chunk_word);
    }
    __syncthreads();

    const int column = threadIdx.x % kSliceChannels<T>,
              channel = slice * kSliceChannels<T> + column;
    if (channel >= args.inputs) return;
#pragma unroll 1
    for (int row = threadIdx.x / kSliceChannels<T>; row < plan.taps + kRowsAfterTaps;
         row += kThreads / kSliceChannels<T>) {
      const bool is_tap = row < plan.taps;
      const int place = is_tap ? row % kWarpTaps : kWarpTaps + row - plan.taps;
      float total = 0;
#pragma unroll 1
      for (int w = is_tap ? row / kWarpTaps : 0; w < kWarps;
           w += is_tap ? plan.tap_warps.value() : 1) {
        total += shared[w * kRows + place].elements[column];
      }
      // The Snake's sums came from x's cotangent, which has the scale already.
      if (row <= plan.taps + kBiasRow) total *= args.out.scale;
      to[(is_tap ? plan.stored(row) : row) * args.inputs + channel] = total;
    }
  }

 private:
  // Adds slow[i] * fast[i + j] to the sum of tap j, unless bit j of `skipped(i)` is set.
  template <int kTaps, class Skipped>
  __device__ __forceinline__ void correlate(const Row<T>* slow, const Row<T>* fast, int lines,
                                            Skipped skipped) {
    Word<T> window[kTaps];
#pragma unroll
    for (int j = 0; j < kTaps - 1; ++j) window[j] = read_word(fast[j]);
    for_each_in_groups<kWarpTaps>(lines, [&](int first, int i) {
      window[(i + kTaps - 1) % kTaps] = read_word((fast + first)[i + kTaps - 1]);
      const Word<T> factor = read_word((slow + first)[i]);
      const unsigned mask = skipped(first + i);
#pragma unroll
      for (int j = 0; j < kTaps; ++j) {
        if (!(mask >> j & 1)) add_product<T>(weights_[j], factor, window[(i + j) % kTaps]);
      }
    });
  }

  // The same with fast[i * period + j].
  __device__ __forceinline__ void correlate_strided(const Row<T>* slow, const Row<T>* fast,
                                                    int lines, int period) {
#pragma unroll 1
    for (int i = 0; i < lines; ++i, fast += period) {
      const Word<T> factor = read_word(slow[i]);
#pragma unroll
      for (int j = 0; j < kWarpTaps; ++j) add_product<T>(weights_[j], factor, read_word(fast[j]));
    }
  }

  Word<T> weights_[kWarpTaps] = {}, rows_[kRowsAfterTaps] = {};
};

inline constexpr int kAdders = 16;  // threads that share one sum's parts

template <class T>
__global__ void __launch_bounds__(kWarp* kAdders)
    add_blocks_kernel(const __grid_constant__ DepthwiseCotangentArgs args, const float* parts,
                      int splits) {
  const int64_t count = (args.window.taps + kRowsAfterTaps) * args.inputs;
  const int64_t index = int64_t{blockIdx.x} * kWarp + lane();
  const int adder = warp();
  float total = 0;
#pragma unroll 8
  for (int split = adder; split < (index < count ? splits : 0); split += kAdders) {
    total += parts[split * count + index];
  }
  __shared__ float totals[kAdders][kWarp];
  totals[adder][lane()] = total;
  __syncthreads();
  if (adder > 0 || index >= count) return;
#pragma unroll
  for (int other = 1; other < kAdders; ++other) total += totals[other][lane()];
  args.store_sum<T>(index / args.inputs, index % args.inputs, total);
}

}  // namespace jaxkern::depthwise
