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
#include <bit>

#include "ops/conv/sm90/activators.cuh"
#include "ops/conv/sm90/gradient_part.cuh"
#include "ops/conv/sm90/gradient_sums.cuh"
#include "ops/conv/sm90/high_and_low.h"
#include "ops/conv/sm90/kernels.h"
#include "sm90/ring.cuh"
#include "sm90/roles.cuh"
#include "sm90/wgmma.cuh"

namespace jaxkern::sm90 {
namespace {

// The ring's stages follow it. Each has the cotangent's boxes, then the windows.
struct alignas(1024) Header {
  uint32_t ones[kSliceLines * kLineBytes / 4], zeros[kSliceLines * kLineBytes / 4];
  RingBarriers<kMostGradientStages> barriers;
  cutlass::arch::ClusterBarrier activated[kMostGradientStages];
};
static_assert(sizeof(Header) == kGradientHeaderBytes);

using ChunkRing = Ring<char, kMostGradientStages>;

// Run by the whole first warp. Each lane loads one box of the cotangent or one window of the
// signal.
template <class Tile>
__device__ __forceinline__ void load_chunks(const GradientParameters& p, ChunkRing ring) {
  constexpr int kBoxes = (Tile::kColumns + kBox - 1) / kBox;
  const GradientPlan& plan = p.plan;
  const int lane = threadIdx.x, box_bytes = plan.steps * kLineBytes;
  for (int index = blockIdx.x; index < plan.parts(); index += gridDim.x) {
    const Part<Tile> part(plan, index);
    const int first_window = part.first_window(plan), windows = part.count_windows(plan);
    const bool is_signal = lane >= kBoxes;
    int phase = plan.taps.y_phase(part.turn), channel = part.column + lane * kBox, line = 0;
    int offset = lane * box_bytes;
    if (is_signal) {
      const int window = first_window + lane - kBoxes;
      const TapGroup group = plan.taps.group(part.turn, window / plan.input_boxes);
      phase = group.phase, line = group.line;
      channel = part.column / p.group_outputs * p.inputs + window % plan.input_boxes * kBox;
      offset = kBoxes * box_bytes + (lane - kBoxes) * plan.window_bytes();
    }
    const int bytes = kBoxes * box_bytes + windows * plan.window_bytes();
    for (int chunk = part.first_chunk; chunk < part.last_chunk; ++chunk, ring.advance()) {
      const int pass = chunk % plan.passes, clip = chunk / plan.passes / plan.chunks_per_clip;
      const int step = chunk / plan.passes % plan.chunks_per_clip * plan.steps;
      const bool is_low = pass == (is_signal ? 2 : 1);
      if (lane == 0) ring.reserve(bytes);
      __syncwarp();
      if (lane >= kBoxes + windows) continue;
      (is_signal ? p.x : p.y_cotangent)
          .load(ring.barriers.full[ring.index], &ring.stage() + offset, phase,
                {channel, step + line, clip + is_low * p.batch});
    }
  }
}

template <class T, class Tile>
__device__ __forceinline__ void activate_windows(const GradientParameters& p, ChunkRing ring,
                                                 Header& header, int warp) {
  const GradientPlan& plan = p.plan;
  const Activator<T, kGradientActivators> activator{warp};
  char* const windows = ring.stages + ceil_div(Tile::kColumns, kBox) * plan.steps * kLineBytes;
#pragma unroll 1
  for (int index = blockIdx.x; index < plan.parts(); index += gridDim.x) {
    const Part<Tile> part(plan, index);
    const int lines = part.count_windows(plan) * plan.window_lines;
#pragma unroll 1
    for (int left = part.last_chunk - part.first_chunk; left > 0; --left, ring.advance()) {
      activator.rewrite(windows + ring.acquire(), lines, p.input_activation);
      hand_to_consumers(header.activated[ring.index]);
    }
  }
}

// A consumer's sums over some chunks. One chunk's products stay in flight while the next start.
template <class T, class Tile>
__device__ __forceinline__ void multiply_chunks(const GradientParameters& p, const Header& header,
                                                float (&sums)[Tile::kBoxes][Tile::kColumns / 2],
                                                int first_slot, int consumer, int first_chunk,
                                                int last_chunk, ChunkRing& ring) {
  using Operand = Descriptor<Major::MN>;
  const GradientPlan& plan = p.plan;
  const int box_bytes = plan.steps * kLineBytes, size = plan.taps.group_size;
  const int mine = first_slot + consumer * Tile::kBoxes;
  const int slot = mine + threadIdx.x % Tile::kBoxes;  // each lane places one box
  const int offset = ceil_div(Tile::kColumns, kBox) * box_bytes +
                     (slot / size - first_slot / size) * plan.window_bytes() +
                     slot % size * plan.taps.dilation * kLineBytes;
  int offsets[Tile::kBoxes];
#pragma unroll
  for (int box = 0; box < Tile::kBoxes; ++box) offsets[box] = __shfl_sync(kWholeWarp, offset, box);
  const Operand stages(ring.stages, box_bytes), ones(header.ones, box_bytes),
      zeros(header.zeros, box_bytes);
  int chunk = first_chunk, pass = first_chunk % plan.passes;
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
          // The last of three passes has the cotangent's high part again.
          const Operand constant = mine + box == plan.slots && pass < 2 ? ones : zeros;
          wgmma<T, 1>(sums[box], mine + box < plan.slots ? g + offsets[box] : constant, g,
                      /*keep=*/true);
        }
      }
      cute::warpgroup_commit_batch();
      cute::warpgroup_wait<1>();
      if (line == 0 && chunk > first_chunk) ring.release_previous();
    } while ((line += kBox) < plan.steps);
    ring.advance();
    if (++pass == plan.passes) pass = 0;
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
  const int segment = plan.carries ? kSegmentSteps / plan.steps : plan.chunks;
  const bool is_split = index >= plan.whole && plan.splits > 1;
  float sums[Tile::kBoxes][Tile::kColumns / 2];
#pragma unroll 1
  for (int first = part.first_chunk, last;; first = last) {
#pragma unroll
    for (int i = 0; i < Tile::kBoxes * Tile::kColumns / 2; ++i)
      sums[2 * i / Tile::kColumns][i % (Tile::kColumns / 2)] = 0;
    last = min(first + segment, part.last_chunk);
    multiply_chunks<T, Tile>(p, header, sums, part.first_slot, consumer, first, last, ring);
    const bool is_first = first == part.first_chunk, is_last = last == part.last_chunk;
    if (is_split || !is_first || !is_last) {
      float* const carry = p.carries + blockIdx.x * part.kSums;
      set_aside(sums, is_first ? nullptr : carry,
                is_split && is_last ? p.partial_sums + (index - plan.whole) * part.kSums : carry);
    }
    if (is_last) break;
  }

  if (!is_split) {
    const Destination each =
        part.template destination<T>(p, consumer * Tile::kBoxes + threadIdx.x % Tile::kBoxes);
#pragma unroll
    for (int box = 0; box < Tile::kBoxes; ++box)
      store_box<T>(sums[box], each.of_lane(box), p.outputs);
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
  for (unsigned i = threadIdx.x; i < std::size(header->ones); i += kThreads) {
    header->ones[i] = Element<T>::pack(1, 1), header->zeros[i] = 0;
  }
  cute::tma_store_fence();  // wgmma reads them as TMA would
  __syncthreads();

  ChunkRing ring{reinterpret_cast<char*>(header + 1), header->barriers, p.plan.ring.stages,
                 p.plan.ring.stage_bytes};
  using Registers = RegisterShares<kConsumers, 40>;
  if (consumer < 0) {
    Registers::give_as_producer();
    if (const int warp = warp_index(); warp == 0) {
      load_chunks<Tile>(p, ring);
    } else if (p.input_activation) {
      activate_windows<T, Tile>(p, ring, *header, warp - 1);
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
  const int entries = args.batch * (plan.passes > 1 ? 2 : 1),
            split = plan.splits > 1 ? plan.rest : 0;
  const GradientParameters parameters{
      SignalMap::make<T>(args.x, entries, args.x_steps, args.window.stride, plan.window_lines),
      SignalMap::make<T>(args.y_cotangent, entries, args.y_steps, args.window.upsampling,
                         plan.steps),
      plan,
      int(args.batch),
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

void conv1d_weight_gradient(Executor stream, const WeightGradientArgs& given) {
  const bool is_float = given.dtype == DType::kFloat32;
  const WeightGradientArgs args = is_float ? split_into_high_and_low(stream, given) : given;
  const int multiprocessors = device_attribute(cudaDevAttrMultiProcessorCount);
  const GradientPlan plan = choose_gradient_plan(args, is_float ? 3 : 1, multiprocessors);
  dispatch_tile<kGradientTiles>(plan.tile, [&]<class Tile>() {
    (args.dtype == DType::kFloat16
         ? launch_plan<Float16, Tile>
         : launch_plan<BFloat16, Tile>)(stream, args, plan, multiprocessors);
  });
}

}  // namespace jaxkern::sm90
