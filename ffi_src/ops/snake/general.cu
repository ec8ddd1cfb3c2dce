// The anti-aliased Snake for any ratios and filters. A block stages a few channels of a chunk of
// time as floats, activates the fast signal in shared memory, and decimates it. A thread keeps to
// one channel. Instruction issue bounds it, since the ratios and taps are not known when it is
// compiled.
#include "ops/snake/general.h"
#include "ops/snake/sums.cuh"

namespace jaxkern {
namespace {

constexpr int kThreads = 128;
constexpr int kMaxWidth = 8;  // channels in a block: a sector of floats
constexpr int kFar = 1 << 20;
constexpr int kLeastSpan = SnakeArgs::kLeastChunkBytes / sizeof(Float16);
constexpr int kResidentBlocks = 5, kTileFloats = 11 << 10;  // they fill a multiprocessor

// kPitch is 1 for a single channel, and otherwise kMaxWidth.
template <Pass kPass, class T, int kPitch>
__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    general_kernel(const __grid_constant__ SnakeArgs args, const __grid_constant__ GeneralTile tile,
                   Divisor<uint32_t> slices, Divisor<uint32_t> chunks, int64_t y_length) {
  constexpr bool kTransposed = kPass == Pass::kCotangent;
  extern __shared__ float memory[];
  const auto [rest, slice] = slices.divide(blockIdx.x);
  const auto [entry, chunk] = chunks.divide(rest);
  const int64_t inner = args.rows.inner, channel = int64_t{slice} * blockDim.x + threadIdx.x;
  const bool has_row = channel < inner;
  const int64_t row = has_row ? entry * inner + channel : 0;
  const int left = clamp(args.length_of(row) - int64_t{chunk} * tile.span, 0, kFar);
  const bool is_active = has_row && left > 0;
  GeneralRow<kPass, T, float, kPitch> own{
      tile, memory + threadIdx.x, chunk == 0, left, {load_coefficients<kPass>(args, row)}};

  // Where the tile starts in a signal of `length`, of which each tile has `span`.
  const auto origin = [&](int64_t length, int span) {
    return (entry * length + int64_t{chunk} * span) * inner + channel;
  };
  const auto stage = [&](float* to, Window window, const void* signal, int64_t length, int span,
                         int count, bool repeats) {
    const T* const from = static_cast<const T*>(signal) + origin(length, span);
    const int earliest = -std::min<int64_t>(int64_t{chunk} * span, kFar);
    for (int i = threadIdx.y; !signal && i < window.count; i += blockDim.y) to[i * kPitch] = 0;
#pragma unroll 8
    for (int i = threadIdx.y; signal && i < window.count; i += blockDim.y) {
      const int time = i - window.before, inside = min(max(time, earliest), count - 1);
      const float sample = float(from[inside * inner]);  // always loaded, so that loads overlap
      to[i * kPitch] = repeats || inside == time ? sample : 0;
    }
  };
  if (is_active) {
    stage(own.x(), tile.x, args.x, args.rows.length, tile.span, left, true);
    if constexpr (kPass != Pass::kForward) {
      stage(own.derivative(), tile.derivative, args.derivative,
            kTransposed ? y_length : args.rows.length, tile.derivative_span,
            kTransposed ? tile.filters.output_length(left) : left, !kTransposed);
    }
  }
  __syncthreads();

  for (int run = threadIdx.y; is_active && run < tile.fast_runs(); run += blockDim.y) {
    own.activate_run(run);
  }
  __syncthreads();

  const int64_t length = kTransposed ? args.rows.length : y_length;
  const int count = has_row && args.out
                        ? std::min<int64_t>(length - int64_t{chunk} * tile.out_span, tile.out_span)
                        : 0;
  constexpr int kRun = GeneralTile::kRun;
  for (int t = threadIdx.y * kRun; t < count; t += blockDim.y * kRun) own.decimate_run(t);
  __syncthreads();

  T* const out = static_cast<T*>(args.out) + origin(length, tile.out_span);
  for (int t = threadIdx.y; t < count; t += blockDim.y) out[t * inner] = T(own.out()[t * kPitch]);
  if (kTransposed && args.partial_sums)
    store_block_sums(args, has_row, row, chunk, chunks.value(), own.activation.sums);
}

}  // namespace

void general_anti_alias_snake(Executor stream, const SnakeArgs& args, const SnakeFilters& filters) {
  if (args.rows.outer * args.rows.inner == 0) return;
  const int width = std::min<int64_t>(args.rows.inner, kMaxWidth), height = kThreads / width;
  const int pitch = width == 1 ? 1 : kMaxWidth;
  // The longest tile that fits and has a run of outputs for each thread at most, evened out over
  // the row. The least one takes under 99 KB, which every GPU has.
  int span = height * GeneralTile::kRun;
  if (args.pass != Pass::kCotangent) span = span * filters.down.ratio / filters.up.ratio;
  while (span > kLeastSpan && GeneralTile(filters, args.pass, span).size() * pitch > kTileFloats)
    span -= span / 8;
  const int64_t even =
      ceil_div(args.rows.length, std::max<int64_t>(ceil_div(args.rows.length, span), 1));
  const GeneralTile tile(filters, args.pass, std::max<int>(even, kLeastSpan));
  const Divisor<uint32_t> slices(ceil_div(args.rows.inner, width));
  const Divisor<uint32_t> chunks(std::max<int64_t>(ceil_div(args.rows.length, tile.span), 1));
  args.require_slots(chunks.value());
  const Grid grid{args.rows.outer * chunks.value() * slices.value(), dim3(width, height),
                  tile.size() * pitch * sizeof(float)};
  dispatch_pass(args.pass, [&]<Pass kPass>() {
    dispatch_float(args.dtype, [&]<class T>() {
      launch(pitch == 1 ? general_kernel<kPass, T, 1> : general_kernel<kPass, T, kMaxWidth>, grid,
             stream, args, tile, slices, chunks, filters.output_length(args.rows.length));
    });
  });
  finish_parameter_cotangents(stream, args, chunks.value());
}

}  // namespace jaxkern
