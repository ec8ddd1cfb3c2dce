// The parameters' gradients. Each warp keeps its sums in registers through all of a block's tiles.
// The block then adds up its warps, and a second kernel the blocks, always in the same order.
#pragma once

#include "ops/depthwise/filter.cuh"

namespace jaxkern::depthwise {

// sums[j] += slow[i] * fast[i + j] for each line i, unless bit j of `skipped(i)` is set.
template <int kTaps, class T, class Skipped>
__device__ __forceinline__ void correlate(Word<T> (&sums)[kWarpTaps], const Row<T>* slow,
                                          const Row<T>* fast, int lines, Skipped skipped) {
  Word<T> window[kTaps];
#pragma unroll
  for (int j = 0; j < kTaps - 1; ++j) window[j] = read_word(fast[j]);
#pragma unroll 1
  for (int first = 0;; first += kTaps, slow += kTaps, fast += kTaps) {
#pragma unroll
    for (int i = 0; i < kTaps; ++i) {
      if (i >= lines - first) return;
      window[(i + kTaps - 1) % kTaps] = read_word(fast[i + kTaps - 1]);
      const Word<T> factor = read_word(slow[i]);
      const unsigned mask = skipped(first + i);
#pragma unroll
      for (int j = 0; j < kTaps; ++j) {
        if (!(mask >> j & 1)) add_product<T>(sums[j], factor, window[(i + j) % kTaps]);
      }
    }
  }
}

template <class T>
class WarpSums {
 public:
  // The warps take kWarpTaps taps each. Where several have the same taps, they share the lines.
  __device__ __forceinline__ void add_weights(const auto& plan, const Row<T>* slow,
                                              const Row<T>* fast, const uint64_t* dropped_taps) {
    const auto [part, index] = plan.tap_warps.divide(warp());
    const int parts = plan.tap_warps.divide(kWarps).quotient, size = plan.owned.size();
    const int first = plan.owned.first + part * size / parts;
    const int lines = plan.owned.first + (part + 1) * size / parts - first;
    if (part >= parts || lines == 0) return;
    slow += first, fast += first * plan.period + index * kWarpTaps;

    const auto none = [](int) { return 0u; };
    if (plan.period > 1) {
#pragma unroll 1
      for (int i = 0; i < lines; ++i, fast += plan.period) {
        const Word<T> factor = read_word(slow[i]);
#pragma unroll
        for (int j = 0; j < kWarpTaps; ++j) add_product<T>(weights_[j], factor, read_word(fast[j]));
      }
    } else if (drops_any(dropped_taps, {first, first + lines})) {
      const uint8_t* const masks = reinterpret_cast<const uint8_t*>(dropped_taps + first) + index;
      correlate<kWarpTaps>(weights_, slow, fast, lines, [&](int i) { return masks[i * sizeof(uint64_t)]; });
    } else if (plan.taps <= kWarpTaps / 2) {
      correlate<kWarpTaps / 2>(weights_, slow, fast, lines, none);
    } else {
      correlate<kWarpTaps>(weights_, slow, fast, lines, none);
    }
  }

  __device__ __forceinline__ void add_bias(const Row<T>* cotangents, Span rows) {
#pragma unroll 4
    for (int row = rows.first + warp(); row < rows.last; row += kWarps) {
      const Word<T> word = read_word(cotangents[row]);
      for_each_element<Word<T>>([&](int i) { rows_[kBiasRow][i] += word[i]; });
    }
  }

  // Four lanes have terms for the same chunk. Each keeps the total of one of its four words.
  __device__ __forceinline__ void add_chunk(ParameterRow row, Chunk<T> terms) {
    for_each_element<Chunk<T>>([&](int i) {
      terms[i] += __shfl_xor_sync(kWholeWarp, terms[i], kRowChunks);
      terms[i] += __shfl_xor_sync(kWholeWarp, terms[i], 2 * kRowChunks);
      if (i / Word<T>::kSize == lane() / kRowChunks) rows_[row][i % Word<T>::kSize] += terms[i];
    });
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

    const int column = threadIdx.x % kSliceChannels<T>, channel = slice * kSliceChannels<T> + column;
    if (channel >= args.inputs) return;
#pragma unroll 1
    for (int row = threadIdx.x / kSliceChannels<T>; row < plan.taps + kRowsAfterTaps;
         row += kThreads / kSliceChannels<T>) {
      const bool is_tap = row < plan.taps;
      const int place = is_tap ? row % kWarpTaps : kWarpTaps + row - plan.taps;
      float total = 0;
#pragma unroll 1
      for (int w = is_tap ? row / kWarpTaps : 0; w < kWarps; w += is_tap ? plan.tap_warps.value() : 1) {
        total += shared[w * kRows + place].elements[column];
      }
      // The Snake's sums came from x's cotangent, which has the scale already.
      if (row <= plan.taps + kBiasRow) total *= args.out.scale;
      to[(is_tap ? plan.stored(row) : row) * args.inputs + channel] = total;
    }
  }

 private:
  Word<T> weights_[kWarpTaps] = {}, rows_[kRowsAfterTaps] = {};
};

inline constexpr int kAdders = 16;  // threads that share one sum's parts

template <class T>
__global__ void __launch_bounds__(kWarp* kAdders)
    add_blocks_kernel(const __grid_constant__ DepthwiseCotangentArgs args, const float* parts, int splits) {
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
