// The anti-aliased Snake, its tangent and its cotangent, for both layouts and any alignment.
//
// A block copies a tile into shared memory, as lines of channels, one line for each time step.
// (Channels-first data is the case of one channel.) Each thread streams along one segment of one
// row, writing its outputs over inputs that it has consumed, and the block copies the tile out.
// Blocks in different phases share a multiprocessor, which overlaps the copies with the arithmetic.
//
// At ratio 2, float32 is bound by memory. The rest is bound by instruction issue: each fast sample
// takes 12 multiply-adds forward and 18 in the derivatives, plus the activation.
#include "jaxkern/cuda/staging.cuh"
#include "ops/snake/addend.cuh"
#include "ops/snake/sm90/kernel.h"
#include "ops/snake/stream.h"
#include "ops/snake/sums.cuh"
#include "ops/snake/tiling.cuh"

namespace jaxkern {
namespace {

static_assert(SnakeTiling::kMaxThreads <= kMaxSummingThreads);

// Steps unrolled together. Longer groups save loop overhead, and miss the instruction cache. Only
// groups near the end of a row check for it.
constexpr int kGroup = 6, kCheckedGroup = SnakeTiling::kSegmentUnit;
static_assert(kGroup % kCheckedGroup == 0);

// Output t replaces input t + kShift, which its own thread has just read. Of the shifts that reach
// far enough, this is the least that keeps every line's alignment to 16 bytes.
constexpr int kShift = 8;

// Blocks of the largest size that a multiprocessor must hold, which sets the registers allowed.
template <Pass kPass, int kRatio>
constexpr int kResidentBlocks = (kPass == Pass::kForward ? 5 : 3) - (kRatio > 2);

// The elements of shared memory that one input takes.
JAXKERN_INLINE int tile_size(const SnakeTiling& tiling) {
  const int lines = kShift + tiling.entries * tiling.segments * tiling.segment + kShift;
  return round_up(lines * tiling.width + 8, 8);
}

// Runs one thread's segment, whose first input is at `x` and which has `left` steps to the end of
// its row. Every thread of the block must call this; those without a segment pass `left` = 0.
template <Pass kPass, int kRatio, class T>
__device__ __forceinline__ ParameterSums<float> run_segment(const StreamFilters<kRatio>& filters,
                                                            SnakeCoefficients<float> coefficients,
                                                            T* x, int derivative_offset, int pitch,
                                                            int segment, bool first, int left) {
  constexpr int kHalo = kReach<kRatio>, kAhead = kShift - kHalo;
  const auto load = [&](const T* at) {
    return Sample<float>{float(at[0]), kPass == Pass::kForward ? 0 : float(at[derivative_offset])};
  };
  const auto load_step = [&](int step) { return load(x + step * pitch); };
  // Checked and unchecked code give the same bits. The vote only keeps a warp from running both.
  const auto any_lane = [](bool condition) { return __any_sync(__activemask(), condition); };

  SnakeStream<kPass, kRatio, T, float> stream(filters, coefficients);
  Sample<float> ahead[kAhead] = {};
  if (left > 0) {
    if (any_lane(first || left < kHalo)) {
      stream.start({first ? 0 : Place::kFar, left - 1}, load_step);
    } else {
      stream.start({Place::kFar, Place::kFar}, load_step);
    }
#pragma unroll
    for (int i = 0; i < kAhead; ++i) ahead[i] = load_step(kHalo + i);
  }
  __syncthreads();  // from here on, no two threads touch the same element

  T* slots = x + kShift * pitch;
  const auto run_group = [&]<int kSteps, bool kChecked>() {
    Sample<float> inputs[kAhead + kSteps] = {};
#pragma unroll
    for (int i = 0; i < kAhead + kSteps; ++i) {
      if (i < kAhead) {
        inputs[i] = ahead[i];
      } else if (!kChecked || i - kAhead < left) {
        inputs[i] = load(slots + (i - kAhead) * pitch);
      }
    }
#pragma unroll
    for (int i = 0; i < kSteps; ++i) {
      const float out =
          stream.step(inputs[i], {Place::kFar, kChecked ? left - 3 - i : Place::kFar});
      if (!kChecked || i < left) slots[i * pitch] = T(out);
    }
#pragma unroll
    for (int i = 0; i < kAhead; ++i) ahead[i] = inputs[kSteps + i];
    slots += kSteps * pitch, left -= kSteps;
  };
  const int stop = max(left - segment, 0), unchecked = max(stop, kHalo) + kGroup;
#pragma unroll 1
  while (left > stop) {
#pragma unroll 1
    while (!any_lane(left < unchecked)) run_group.template operator()<kGroup, false>();
    if (left > stop) run_group.template operator()<kCheckedGroup, true>();
  }
  return stream.sums();
}

// kLoads is as for `stage_in`.
template <Pass kPass, int kRatio, class T, int kLoads>
__global__ void __launch_bounds__(SnakeTiling::kMaxThreads, kResidentBlocks<kPass, kRatio>)
    anti_alias_snake_kernel(const __grid_constant__ SnakeArgs args,
                            const __grid_constant__ StreamFilters<kRatio> filters,
                            const __grid_constant__ SnakeTiling tiling) {
  extern __shared__ uint4 shared[];
  const auto [outer, length, inner] = args.rows;
  const BlockRank rank{threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z),
                       blockDim.x * blockDim.y * blockDim.z};

  // The tile: where it starts, and how much of it the array fills. The last comes first, since the
  // L2 cache may still hold what the kernel before wrote last.
  const auto [rest, slice] = tiling.slices.divide(gridDim.x - 1 - blockIdx.x);
  const auto [group, chunk] = tiling.chunks.divide(rest);
  const int span = tiling.segments * tiling.segment, pitch = tiling.width;
  const int64_t entry = int64_t{group} * tiling.entries, time = int64_t{chunk} * span;
  const int64_t channel = int64_t{slice} * pitch;
  const int entries = std::min<int64_t>(outer - entry, tiling.entries);
  const int width = std::min<int64_t>(inner - channel, pitch);
  const int left = std::min<int64_t>(length - time, Place::kFar), steps = min(left, span);

  const Patch body{(entry * length + time) * inner + channel, inner, width, entries * steps, pitch};
  const int before = time > 0 ? kReach<kRatio> : 0, after = min(left - steps, kReach<kRatio>);
  const Patch with_halo{body.offset - before * inner, inner, width, before + body.height + after,
                        pitch};
  T* const tile = reinterpret_cast<T*>(shared) + kShift * pitch + (body.offset & 7);
  const int derivative_offset = tile_size(tiling);

  stage_in<kLoads>(tile - before * pitch, static_cast<const T*>(args.x), with_halo, rank);
  if constexpr (kPass != Pass::kForward) {
    T* const derivative = tile + derivative_offset - before * pitch;
    if (args.derivative) {
      stage_in<kLoads>(derivative, static_cast<const T*>(args.derivative), with_halo, rank);
    } else {
      for (int i = rank.thread; i < with_halo.height * pitch; i += rank.threads)
        derivative[i] = T{};
    }
  }

  // This thread's segment.
  const bool has_row = threadIdx.x < width && threadIdx.z < entries;
  const int64_t row = (entry + threadIdx.z) * inner + channel + threadIdx.x;
  const int start = threadIdx.y * tiling.segment;
  const auto coefficients = load_coefficients<kPass>(args, has_row ? row : 0);
  const int row_left = has_row ? clamp(args.length_of(row) - time - start, 0, left) : 0;
  T* const own = tile + (threadIdx.z * steps + start) * pitch + threadIdx.x;
  wait_for_staging();
  const ParameterSums<float> sums =
      run_segment<kPass>(filters, coefficients, own, derivative_offset, pitch, tiling.segment,
                         time + start == 0, row_left);
  if (args.lengths && has_row) {
    for (int step = row_left; step < min(steps - start, tiling.segment); ++step)
      own[(kShift + step) * pitch] = T{};
  }

  __syncthreads();
  if (kPass == Pass::kCotangent && args.addend) {  // it takes the derivative's place
    stage_in<kLoads>(tile + kShift * pitch + derivative_offset, static_cast<const T*>(args.addend),
                     body, rank);
    wait_for_staging();
    T* const all = reinterpret_cast<T*>(shared);
    add_tile(all, all + derivative_offset, derivative_offset, rank.thread, rank.threads);
    __syncthreads();
  }
  if (args.out) stage_out(static_cast<T*>(args.out), tile + kShift * pitch, body, rank);

  if (kPass == Pass::kCotangent && args.partial_sums) {
    store_block_sums(args, has_row, row, chunk, tiling.chunks.value(), sums);
  }
}

void anti_alias_snake(Executor stream, const SnakeArgs& args, const SnakeFilters& taps) {
  const int64_t rows = args.rows.outer * args.rows.inner;
  if (rows == 0) return;
  dispatch_float(args.dtype, [&]<class T>() {
    const int step_bytes = (args.pass == Pass::kForward ? 1 : 2) * sizeof(T);
    const SnakeTiling tiling(args.rows, args.pass, sizeof(T));
    const bool is_ragged =
        tiling.slices.value() > 1 && widest_unit(args.rows.inner * sizeof(T)) < 16;
    args.require_slots(tiling.chunks.value());
    const Grid grid{tiling.tiles, dim3(tiling.width, tiling.segments, tiling.entries),
                    size_t(tile_size(tiling)) * step_bytes};
    dispatch_filters(taps, [&]<int kRatio>(const StreamFilters<kRatio>& filters) {
      dispatch_pass(args.pass, [&]<Pass kPass>() {
        auto kernel = anti_alias_snake_kernel<kPass, kRatio, T, 1>;
        if constexpr (sizeof(T) == 2 && kRatio == 2) {  // its longer code would slow aligned rows
          if (is_ragged) kernel = anti_alias_snake_kernel<kPass, kRatio, T, 8>;
        }
        launch(kernel, grid, stream, args, filters, tiling);
      });
    });
    finish_parameter_cotangents(stream, args, tiling.chunks.value());
  });
}

}  // namespace

void anti_alias_snakes(Executor stream, std::span<const SnakeArgs> members,
                       const SnakeFilters& taps) {
#ifdef JAXKERN_SM90
  if (sm90::supports(members, taps) && runs_sm90())
    return sm90::anti_alias_snakes(stream, members, taps);
#endif
  for (const SnakeArgs& args : members) anti_alias_snake(stream, args, taps);
}

}  // namespace jaxkern
