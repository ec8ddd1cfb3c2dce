// The anti-aliased Snake for any ratios and filters. A block stages a few channels of a stretch of
// time as floats, activates the fast signal in shared memory, and decimates it. A thread keeps to
// one channel. Instruction issue bounds it: the taps are not known when it is compiled, so every 42
// multiply-adds need 6 loads of taps and 12 of samples.
#include "common/snake_general.h"
#include "cuda/snake_sums.cuh"

namespace jaxkern {
namespace {

constexpr int kThreads = kMaxSummingThreads;
constexpr int kFar = 1 << 20;
constexpr int kLeastSpan = SnakeArgs::kBytesPerSlot / sizeof(Float16);
constexpr int kTileFloats = 10 << 10;  // five such blocks share a multiprocessor

template <Pass kPass, class T>
__global__ void __launch_bounds__(kThreads)
    general_kernel(const __grid_constant__ SnakeArgs args, const __grid_constant__ GeneralTile tile,
                   Divisor<uint32_t> slices, Divisor<uint32_t> stretches, int64_t y_length) {
  constexpr bool kTransposed = kPass == Pass::kCotangent;
  extern __shared__ float memory[];
  const auto [rest, slice] = slices.divide(blockIdx.x);
  const auto [entry, stretch] = stretches.divide(rest);
  const int64_t inner = args.rows.inner, channel = int64_t{slice} * blockDim.x + threadIdx.x;
  const bool has_row = channel < inner;
  const int64_t row = has_row ? entry * inner + channel : 0;
  const int left = clamp(args.length_of(row) - int64_t{stretch} * tile.span, 0, kFar);
  const bool is_active = has_row && left > 0;
  GeneralRow<kPass, T, float> own{tile,
                                  memory + threadIdx.x,
                                  int(blockDim.x),
                                  stretch == 0,
                                  left,
                                  {load_coefficients<kPass>(args, row)}};

  // Where the tile starts in a signal of `length`, of which each tile has `span`.
  const auto origin = [&](int64_t length, int span) {
    return (entry * length + int64_t{stretch} * span) * inner + channel;
  };
  const auto stage = [&](float* to, Window window, const void* signal, int64_t length, int span,
                         int count, bool repeats) {
    const T* const from = static_cast<const T*>(signal) + origin(length, span);
    const int earliest = -std::min<int64_t>(int64_t{stretch} * span, kFar);
    for (int i = threadIdx.y; !signal && i < window.count; i += blockDim.y) to[i * own.pitch] = 0;
#pragma unroll 4
    for (int i = threadIdx.y; signal && i < window.count; i += blockDim.y) {
      const int time = i - window.before, inside = min(max(time, earliest), count - 1);
      const float sample = float(from[inside * inner]);  // always loaded, so that loads overlap
      to[i * own.pitch] = repeats || inside == time ? sample : 0;
    }
  };
  if (is_active) {
    stage(own.x(), tile.x, args.x, args.rows.length, tile.span, left, true);
    if constexpr (kPass != Pass::kForward) {
      stage(own.seed(), tile.seed, args.seed, kTransposed ? y_length : args.rows.length,
            tile.seed_span, kTransposed ? tile.filters.output_length(left) : left, !kTransposed);
    }
  }
  __syncthreads();

  for (int run = threadIdx.y; is_active && run < tile.fast_runs(); run += blockDim.y) {
    own.activate_run(run);
  }
  __syncthreads();

  const int64_t length = kTransposed ? args.rows.length : y_length;
  const int count =
      has_row && args.out
          ? std::min<int64_t>(length - int64_t{stretch} * tile.out_span, tile.out_span)
          : 0;
  constexpr int kRun = GeneralTile::kRun;
  for (int t = threadIdx.y * kRun; t < count; t += blockDim.y * kRun) own.decimate_run(t);
  __syncthreads();

  T* const out = static_cast<T*>(args.out) + origin(length, tile.out_span);
  for (int t = threadIdx.y; t < count; t += blockDim.y)
    out[t * inner] = T(own.out()[t * own.pitch]);
  if (kTransposed && args.partial_sums)
    store_block_sums(args, has_row, row, stretch, stretches.value(), own.activation.sums);
}

}  // namespace

void general_anti_alias_snake(Executor stream, const SnakeArgs& args, const SnakeFilters& filters) {
  if (args.rows.outer * args.rows.inner == 0) return;
  const int width = std::min<int64_t>(args.rows.inner, 8), height = kThreads / width;
  // The longest tile that fits and has a run of outputs for each thread at most, evened out over
  // the row. The least one takes under 99 KB, which every GPU has.
  const auto fits = [&](const GeneralTile& tile) {
    return tile.size() * width <= kTileFloats && tile.out_span <= height * GeneralTile::kRun;
  };
  int span = kLeastSpan;
  while (span < args.rows.length && fits(GeneralTile(filters, args.pass, span + kWarp)))
    span += kWarp;
  const int64_t even =
      ceil_div(args.rows.length, std::max<int64_t>(ceil_div(args.rows.length, span), 1));
  const GeneralTile tile(filters, args.pass, std::max<int>(even, kLeastSpan));
  const Divisor<uint32_t> slices(ceil_div(args.rows.inner, width));
  const Divisor<uint32_t> stretches(std::max<int64_t>(ceil_div(args.rows.length, tile.span), 1));
  const Grid grid{args.rows.outer * stretches.value() * slices.value(), dim3(width, height),
                  tile.size() * width * sizeof(float)};
  dispatch_pass(args.pass, [&]<Pass kPass>() {
    dispatch_float(args.dtype, [&]<class T>() {
      launch(general_kernel<kPass, T>, grid, stream, args, tile, slices, stretches,
             filters.output_length(args.rows.length));
    });
  });
  finish_parameter_cotangents(stream, args, stretches.value());
}

}  // namespace jaxkern
