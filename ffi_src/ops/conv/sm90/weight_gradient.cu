// The gradients of a convolution's weights and bias on Hopper's tensor cores.
//
// For each tap, it is a product of the signal and the cotangent that sums over time. So both are
// MN-major operands, and the taps of a group read one window of the signal from later lines. The
// bias's gradient is one more such product, with ones in place of the signal.
//
// One block stays on each multiprocessor: a producer thread, and two consumers that share a tile's
// slots. Tiles that do not fill a wave are split in time, and a second kernel adds their parts in
// order, so the bits never vary. Tensor cores bound wide layers, and memory narrow ones.
//
// If x has an activation, the producer's other three warps apply it to each window as it lands.
// float32 needs more of them: see tf32_gradient.cuh.
#include <bit>

#include "ops/conv/sm90/activators.cuh"
#include "ops/conv/sm90/gradient_part.cuh"
#include "ops/conv/sm90/gradient_sums.cuh"
#include "ops/conv/sm90/kernels.h"
#include "ops/conv/sm90/tf32_gradient.cuh"

namespace jaxkern::sm90 {
namespace {

using Header = GradientHeader;

// The lines of the cotangent that one copy takes.
template <class T>
JAXKERN_INLINE int count_copied_lines(const GradientPlan& plan) {
  return std::is_same_v<T, float> ? kSliceLines : plan.lines;
}

// Run by the whole first warp. Each lane makes one copy: of the cotangent, or of a line of inputs
// in one window of the signal.
template <class T, class Tile>
__device__ __forceinline__ void load_chunks(const GradientParameters& p, ChunkRing ring) {
  constexpr int kAcross = ceil_div(Tile::kColumns, kLineElements<T>);
  constexpr int kWindowCopies = kBox / kLineElements<T>;
  const GradientPlan& plan = p.plan;
  const int lane = threadIdx.x, copied_lines = count_copied_lines<T>(plan);
  const int of_signal = lane - kAcross * (plan.lines / copied_lines);
  for (int index = blockIdx.x; index < plan.parts(); index += gridDim.x) {
    const Part<Tile> part(plan, index);
    const int first_window = part.first_window(plan), windows = part.count_windows(plan);
    int phase = plan.taps.y_phase(part.turn),
        channel = part.column + lane % kAcross * kLineElements<T>;
    int line = lane / kAcross * copied_lines / plan.clips,
        offset = lane * copied_lines * kLineBytes;
    if (of_signal >= 0) {
      const int window = first_window + of_signal / kWindowCopies;
      const TapGroup group = plan.taps.group(part.turn, window / plan.input_boxes);
      phase = group.phase, line = group.line;
      channel = part.column / p.group_outputs * p.inputs + window % plan.input_boxes * kBox +
                of_signal % kWindowCopies * kLineElements<T>;
      offset = plan.cotangent_bytes + of_signal * plan.window_lines * kLineBytes;
    }
    const int bytes = plan.cotangent_bytes + windows * plan.window_bytes, steps = plan.steps();
    for (int chunk = part.first_chunk; chunk < part.last_chunk; ++chunk, ring.advance()) {
      const int clip = chunk / plan.chunks_per_clip * plan.clips;
      const int step = chunk % plan.chunks_per_clip * steps;
      if (lane == 0) ring.reserve(bytes);
      __syncwarp();
      if (of_signal >= windows * kWindowCopies) continue;
      (of_signal >= 0 ? p.x : p.y_cotangent)
          .load_clips(ring.barriers.full[ring.index], &ring.stage() + offset, phase,
                      {channel, step + line, clip});
    }
  }
}

template <class T, class Tile>
__device__ __forceinline__ void rewrite_chunks(const GradientParameters& p, ChunkRing ring,
                                               Header& header, int warp) {
  constexpr bool kIsFloat = std::is_same_v<T, float>;
  const GradientPlan& plan = p.plan;
  const Activator<T, kGradientActivators> activator{warp};
  const CotangentTransposer<Tile> transposer{header, warp};
#pragma unroll 1
  for (int index = blockIdx.x; index < plan.parts(); index += gridDim.x) {
    const Part<Tile> part(plan, index);
    const int lines = part.count_windows(plan) * plan.window_bytes / kLineBytes;
    const bool sums_bias = kIsFloat && part.has_bias(p);
    if (sums_bias) transposer.clear_bias(plan.lines);
#pragma unroll 1
    for (int left = part.last_chunk - part.first_chunk; left > 0; --left, ring.advance()) {
      char* const stage = ring.stages + ring.acquire();
      if (kIsFloat) transposer.transpose(stage, plan.lines, sums_bias);
      activator.rewrite(stage + plan.cotangent_bytes, lines, p.input_activation);
      hand_to_consumers(header.activated[ring.index]);
    }
    if (sums_bias) transposer.store_bias(p, index);
  }
}

// A consumer's sums over some chunks. One chunk's products stay in flight while the next start.
template <class T, class Tile>
__device__ __forceinline__ void multiply_chunks(const GradientParameters& p, const Header& header,
                                                float (&sums)[Tile::kBoxes][Tile::kColumns / 2],
                                                const Part<Tile>& part, int consumer,
                                                int first_chunk, int last_chunk, ChunkRing& ring) {
  using Operand = Descriptor<Major::MN>;
  const GradientPlan& plan = p.plan;
  const int box_bytes = plan.lines * kLineBytes, mine = part.first_slot + consumer * Tile::kBoxes;
  // Each lane places one box.
  const auto [window, tap] =
      part.locate_slot(plan, consumer * Tile::kBoxes + threadIdx.x % Tile::kBoxes);
  int offsets[Tile::kBoxes];
#pragma unroll
  for (int box = 0; box < Tile::kBoxes; ++box)
    offsets[box] = __shfl_sync(kWholeWarp, window + tap, box);
  const Operand stages(ring.stages, box_bytes), ones(header.ones, box_bytes),
      zeros(header.zeros, box_bytes);
  int chunk = first_chunk;
  fence(sums);
#pragma unroll 1
  do {
    const Operand stage = stages + ring.acquire();
    if (p.input_activation) header.activated[ring.index].wait(ring.phase);
    int line = 0;
#pragma unroll 1
    do {
      cute::warpgroup_arrive();
#pragma unroll
      for (int slice = 0; slice < kBox / kSliceLines; ++slice) {
        const Operand g = (stage + line * kLineBytes).slice(slice);
#pragma unroll
        for (int box = 0; box < Tile::kBoxes; ++box) {
          const Operand constant = mine + box == plan.slots ? ones : zeros;
          wgmma<T, 1>(sums[box], mine + box < plan.slots ? g + offsets[box] : constant, g,
                      /*keep=*/true);
        }
      }
      cute::warpgroup_commit_batch();
      cute::warpgroup_wait<1>();
      if (line == 0 && chunk > first_chunk) ring.release_previous();
    } while ((line += kBox) < plan.lines);
    ring.advance();
  } while (++chunk < last_chunk);
  cute::warpgroup_wait<0>();
  fence(sums);
  ring.release_previous();
}

template <class T, class Tile>
__device__ __forceinline__ void sum_part(const GradientParameters& p, const Header& header,
                                         int index, int consumer, ChunkRing& ring) {
  const GradientPlan& plan = p.plan;
  const Part<Tile> part(plan, index);
  const int segment = plan.carries ? kSegmentSteps / plan.lines : plan.chunks;
  constexpr bool kIsFloat = std::is_same_v<T, float>;
  const bool is_split = Part<Tile>::partial_sums(p, index);
  // In float32, the transposers write the bias's slot.
  const int skipped = kIsFloat ? plan.slots - part.first_slot - consumer * Tile::kBoxes : -1;
  float sums[Tile::kBoxes][Tile::kColumns / 2];
#pragma unroll 1
  for (int first = part.first_chunk, last;; first = last) {
#pragma unroll
    for (int i = 0; i < Tile::kBoxes * Tile::kColumns / 2; ++i)
      sums[2 * i / Tile::kColumns][i % (Tile::kColumns / 2)] = 0;
    last = min(first + segment, part.last_chunk);
    if constexpr (kIsFloat) {
      multiply_tf32_chunks<Tile>(p, header, sums, part, consumer, last - first, ring);
    } else {
      multiply_chunks<T, Tile>(p, header, sums, part, consumer, first, last, ring);
    }
    const bool is_first = first == part.first_chunk, is_last = last == part.last_chunk;
    if (is_split || !is_first || !is_last) {
      float* const carry = p.carries + blockIdx.x * part.kSums;
      set_aside(sums, is_first ? nullptr : carry,
                is_split && is_last ? Part<Tile>::partial_sums(p, index) : carry, skipped);
    }
    if (is_last) break;
  }

  if (!is_split) {
    const Destination each =
        part.template destination<T>(p, consumer * Tile::kBoxes + threadIdx.x % Tile::kBoxes);
#pragma unroll
    for (int box = 0; box < Tile::kBoxes; ++box) {
      if (box != skipped) store_box<T>(sums[box], each.of_lane(box), p.outputs);
    }
  }
  __syncwarp();
}

template <class T, class Tile>
__global__ void __launch_bounds__(kThreads, 1)
    weight_gradient_kernel(const __grid_constant__ GradientParameters p) {
  extern __shared__ Header header[];
  const int consumer = consumer_index();
  if (threadIdx.x == 0) {
    for (auto& activated : header->activated) activated.init(kGradientActivators * kWarp);
    header->barriers.init(kConsumers * kWarpgroupWarps);
  }
  if constexpr (!std::is_same_v<T, float>) {
    for (unsigned i = threadIdx.x; i < std::size(header->ones); i += kThreads) {
      header->ones[i] = Element<T>::pack(1, 1), header->zeros[i] = 0;
    }
    cute::tma_store_fence();  // wgmma reads them as TMA would
  }
  __syncthreads();

  ChunkRing ring{reinterpret_cast<char*>(header + 1), header->barriers, p.plan.ring.stages,
                 p.plan.ring.stage_bytes};
  using Registers = RegisterShares<kConsumers, 40>;
  if (consumer < 0) {
    Registers::give_as_producer();
    if (const int warp = warp_index(); warp == 0) {
      load_chunks<T, Tile>(p, ring);
    } else if (std::is_same_v<T, float> || p.input_activation) {
      rewrite_chunks<T, Tile>(p, ring, *header, warp - 1);
    }
  } else {
    Registers::take_as_consumer();
    for (int index = blockIdx.x; index < p.plan.parts(); index += gridDim.x) {
      sum_part<T, Tile>(p, *header, index, consumer, ring);
    }
  }
}

template <class T, class Tile>
void launch_plan(Executor stream, WeightGradientArgs args, const GradientPlan& plan,
                 int multiprocessors) {
  constexpr int kSums = Part<Tile>::kSums;
  const int split = plan.splits > 1 ? plan.rest : 0;
  const GradientParameters parameters{
      SignalMap::make<Loaded<T>>(args.x, args.batch, args.x_steps, args.window.stride,
                                 plan.window_lines / plan.clips, plan.clips),
      SignalMap::make<T>(args.y_cotangent, args.batch, args.y_steps, args.window.upsampling,
                         count_copied_lines<T>(plan) / plan.clips, plan.clips),
      plan,
      int(args.outputs),
      int(args.group_inputs()),
      int(args.group_outputs()),
      args.input_activation,
      args.weights,
      args.float_result,
      args.bias,
      args.workspace.take<float>(split * plan.splits * kSums),
      args.workspace.take<float>(plan.carries * multiprocessors * kSums)};
  launch(weight_gradient_kernel<T, Tile>,
         {std::min(plan.parts(), multiprocessors), kThreads, size_t(plan.shared_bytes())}, stream,
         parameters);
  const unsigned adders = std::min(std::bit_ceil<unsigned>(ceil_div(plan.splits, 8)), 8u);
  const dim3 threads(kAddThreads / adders, adders);
  launch(add_parts_kernel<T, Tile>, {split * kSums / 4 / threads.x, threads}, stream, parameters);
}

}  // namespace

void conv1d_weight_gradient(Executor stream, const WeightGradientArgs& args) {
  const int multiprocessors = device_attribute(cudaDevAttrMultiProcessorCount);
  const GradientPlan plan = choose_gradient_plan(args, multiprocessors);
  dispatch_float(args.dtype, [&]<class T>() {
    dispatch_tile<kGradientTiles>(plan.tile, [&]<class Tile>() {
      launch_plan<T, Tile>(stream, args, plan, multiprocessors);
    });
  });
}

}  // namespace jaxkern::sm90
