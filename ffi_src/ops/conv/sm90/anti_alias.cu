// The anti-aliased Snake and a narrow convolution in one kernel.
//
// One block stays on each multiprocessor, and takes its share of the steps in tiles that have all
// the channels. Tiles pass from role to role through two rings:
//
//   1 loader        copies a raw tile in, as one run of bytes
//   12 activators   each take 16 channels over a run of steps, and write the activated tile
//   3 consumers     of 4 warps each, multiply boxes of 64 steps by the weights, and store them
//
// One more thread loads the weights: once if they fit, and otherwise for every tile. Both kinds of
// product use the tensor cores, so their times mostly add up, and hide that of memory.
//
// Several layers may share a launch. Each then has some of the blocks.
#define CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED  // for 48 columns

#include "ops/conv/sm90/anti_alias_plan.h"
#include "ops/conv/sm90/row_sums.cuh"
#include "ops/snake/sm90/banded.cuh"
#include "sm90/ring.cuh"
#include "sm90/roles.cuh"
#include "sm90/wgmma.cuh"

namespace jaxkern::sm90 {
namespace {

using Plan = AntiAliasPlan;
constexpr int kActivatorThreads = Plan::kActivators * kWarp;
constexpr int kConsumerThreads = Plan::kConsumers * kWarpgroup;
constexpr int kBlockThreads = kWarpgroup + kActivatorThreads + kConsumerThreads;
constexpr int kActivatorsBarrier = 0, kConsumersBarrier = 1;

// TF32 errs far less than bfloat16 rounds, and no more than float32's own products do.
template <class T>
using Snake = BandedSnake<Pass::kForward, T,
                          std::is_same_v<T, Float16> ? Decimation::kSplit : Decimation::kTf32>;

// How the activators divide a tile: each half of a warp takes one run of one octet of channels.
struct Division {
  Divisor<uint32_t> octets, runs;

  Division() = default;
  explicit Division(int count) : octets(count), runs(2 * Plan::kActivators / count) {}
};

struct Parameters {
  AntiAliasPlan plan;
  Matrix x;
  const char* weights;
  Epilogue out;
  InputSnake snake;
  BandedFilters bands;
  int x_steps, inputs;
  int first_block, share, spare;  // the boxes of each block, and the blocks that have one more
  Divisor<uint32_t> clip_boxes;
  // Near an end of the clip, both halves of a warp must be at the same step.
  Division paired, tight;
};

struct Layers {
  Parameters of[kMostMembers];
  unsigned first_blocks[kMostMembers];
};

// The rings follow it: of weights, of activated tiles and of raw ones. memcheck takes a wgmma's
// operand to be contiguous, and so would report one that came last.
template <class T>
struct alignas(128) Header {
  typename Snake<T>::Bands interior[kWarp];
  float2 coefficients[kAntiAliasInputs];
  float bias[kAntiAliasColumns.back()];
  RingBarriers<Plan::kMostWeightStages> weights;
  RingBarriers<Plan::kMostTiles> raw, activated;
};

using TileRing = Ring<char, Plan::kMostTiles>;
using WeightRing = Ring<char, Plan::kMostWeightStages>;

struct Tile {
  int entry, row, boxes;

  // The blocks of 8 steps that it activates. It holds one more on either side.
  __device__ __forceinline__ int first_block(const Plan& plan) const {
    return (row - plan.lead) >> 3;
  }
  __device__ __forceinline__ int blocks(const Plan& plan) const {
    return boxes * (kBox / kBlockSteps) + plan.halo_blocks;
  }
  __device__ __forceinline__ int length(const Parameters& p) const {
    return p.out.lengths ? p.out.length_of(entry) : p.x_steps;
  }
};

// Boxes of 64 steps are numbered through the batch, and each block has an equal share.
template <class F>
__device__ __forceinline__ void for_each_tile(const Parameters& p, F f) {
  const int block = blockIdx.x - p.first_block;
  int box = block * p.share + min(block, p.spare);
  const int end = box + p.share + (block < p.spare);
  // A short first tile fills the pipeline sooner, unless one tile would give each consumer a box.
  int most = min(p.plan.tile_boxes, end - box > Plan::kConsumers ? 2 : Plan::kConsumers);
#pragma unroll 1
  do {
    const auto [entry, in_clip] = p.clip_boxes.divide(box);
    const int boxes = min(min(most, end - box), int(p.clip_boxes.value() - in_clip));
    f(Tile{int(entry), int(in_clip) * kBox, boxes});
    box += boxes, most = p.plan.tile_boxes;
  } while (box < end);
}

// Steps outside the clip are left as they are, since the activation ignores them.
template <class T>
__device__ __forceinline__ void load_tiles(const Parameters& p, TileRing ring) {
  const int step_bytes = p.inputs * sizeof(T);
  for_each_tile(p, [&](const Tile& tile) {
    const int origin = (tile.first_block(p.plan) - 1) * kBlockSteps, first = max(origin, 0);
    const int end = min(origin + (tile.blocks(p.plan) + 2) * kBlockSteps, tile.length(p));
    const int bytes = max(end - first, 0) * step_bytes;
    LoadBarrier& landed = ring.reserve(bytes);
    if (bytes > 0) {
      bulk_load(landed, &ring.stage() + (first - origin) * step_bytes,
                p.x.at<T>(tile.entry, first, 0), bytes);
    }
    ring.advance();
  });
}

__device__ __forceinline__ void load_weights(const Parameters& p, WeightRing ring,
                                             int slice_bytes) {
  const auto load_all = [&](Tile = {}) {
#pragma unroll 1
    for (int slice = 0; slice < p.plan.slices; slice += p.plan.stage_slices, ring.advance()) {
      const int bytes = min(p.plan.stage_slices, p.plan.slices - slice) * slice_bytes;
      bulk_load(ring.reserve(bytes), &ring.stage(), p.weights + slice * slice_bytes, bytes);
    }
  };
  p.plan.is_resident() ? load_all() : for_each_tile(p, load_all);
}

template <class T>
__device__ __forceinline__ void activate_tile(const Parameters& p, const Header<T>& header,
                                              char* raw, char* planes, const Tile& tile,
                                              int activator) {
  using Block = typename Snake<T>::Block;
  const int origin = tile.first_block(p.plan), blocks = tile.blocks(p.plan);
  const int length = tile.length(p);
  const bool is_interior =
      origin >= 1 && origin + blocks + int(p.tight.runs.value()) <= length >> 3;
  const Division& division = is_interior ? p.tight : p.paired;
  const int run_blocks = division.runs.divide(blocks + division.runs.value() - 1).quotient;
  const auto place = [&](int half) { return division.octets.divide(2 * activator + half); };

  const auto [run, octet] = place(Block::address_octet());
  const auto cursor = [&](char* start, int step_bytes, int plane_bytes) {
    return Cursor{Block::lane_address([&](int step, int index) {
                    return start + (run * run_blocks * kBlockSteps + step) * step_bytes +
                           (octet * 8 / Vector<T>::kSize + index) * plane_bytes;
                  }),
                  step_bytes};
  };
  Snake<T> snake(cursor(raw, p.inputs * sizeof(T), kChunkBytes),
                 cursor(planes, kChunkBytes, p.plan.plane_bytes));
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    const int channel = Block::channel(row);
    const float2 k = header.coefficients[8 * place(channel / 8).remainder + channel % 8];
    snake.activations[row].k = {k.x, k.y};
  }
  const int own_run = place(0).quotient, first = origin + own_run * run_blocks;
  if (own_run >= division.runs.value()) return;
  snake.run(p.bands, header.interior[threadIdx.x], first, first + run_blocks, length);
}

template <class T>
__device__ __forceinline__ void activate_tiles(const Parameters& p, Header<T>& header, TileRing raw,
                                               TileRing activated, int activator) {
  const int index = activator * kWarp + threadIdx.x;
  if (index < kAntiAliasInputs) {
    const auto k = p.snake.coefficients(min(index, p.inputs - 1));
    header.coefficients[index] = {k.alpha, k.inverse_beta};
  } else if (activator == Plan::kActivators - 1) {
    header.interior[index % kWarp].fill(p.bands, WindowPlace::interior());
  }
  cutlass::arch::NamedBarrier::sync(kActivatorThreads, kActivatorsBarrier);
  for_each_tile(p, [&](const Tile& tile) {
    raw.acquire();
    LoadBarrier& written = activated.reserve();
    activate_tile(p, header, &raw.stage(), &activated.stage(), tile, activator);
    cute::tma_store_fence();  // wgmma and TMA both reach shared memory through another proxy
    written.arrive();
    header.raw.empty[raw.index].arrive();  // from every thread, which racecheck can follow
    raw.advance(), activated.advance();
  });
}

// Adds the products of one box of a tile. A round stays in flight while the next stage starts.
template <class T, int kCount>
__device__ __forceinline__ void multiply_box(const Plan& plan, float (&sums)[kCount],
                                             const char* box, WeightRing& weights) {
  // One instruction must fit the registers that a thread was launched with.
  constexpr int kParts = kCount > 32 ? 2 : 1;
  const auto a = Descriptor<Major::K>::chunked(box, 0);
  const auto stages = Descriptor<Major::K>::chunked(weights.stages, 2 * kCount * kChunkBytes);
  int slice = 0;
  fence(sums);
#pragma unroll 1
  do {
    auto b = stages + weights.acquire();
    const int first = slice, end = min(first + plan.stage_slices, plan.slices);
#pragma unroll 1
    do {
      cute::warpgroup_arrive();
#pragma unroll
      for (int i = 0; i < Plan::kRoundSlices; ++i, b = b + 2 * kCount * kSliceBytes) {
#pragma unroll
        for (int part = 0; part < kParts; ++part) {
          wgmma<T, 1>(reinterpret_cast<float (&)[kCount / kParts]>(sums[part * kCount / kParts]),
                      a + plan.slice_offsets[slice + i], b + part * kCount * kChunkBytes,
                      /*keep=*/true);
        }
      }
      cute::warpgroup_commit_batch();
    } while ((slice += Plan::kRoundSlices) < end);
    cute::warpgroup_wait<1>();
    if (first > 0) weights.release_previous();
    if (!plan.is_resident()) weights.advance();
  } while (slice < plan.slices);
  cute::warpgroup_wait<0>();
  fence(sums);
  if (!plan.is_resident()) weights.release_previous();
}

// A consumer with no box in a tile must still release the stages that stream by.
__device__ __forceinline__ void skip_box(const Plan& plan, WeightRing& weights) {
#pragma unroll 1
  for (int slice = 0; !plan.is_resident() && slice < plan.slices; slice += plan.stage_slices) {
    weights.acquire();
    weights.advance();
    weights.release_previous();
  }
}

template <class T, int kColumns>
__device__ __forceinline__ void multiply_tiles(const Parameters& p, Header<T>& header,
                                               TileRing tiles, WeightRing weights, int warp) {
  const int consumer = warp / kWarpgroupWarps, warp_row = warp % kWarpgroupWarps * 16;
  if (const int column = warp * kWarp + threadIdx.x; column < kColumns) {
    header.bias[column] = bias_at<T>(p.out, column);
  }
  cutlass::arch::NamedBarrier::sync(kConsumerThreads, kConsumersBarrier);
  for_each_tile(p, [&](const Tile& tile) {
    if (consumer >= tile.boxes) tiles.acquire(), skip_box(p.plan, weights);
#pragma unroll 1
    for (int box = consumer; box < tile.boxes; box += Plan::kConsumers) {
      RowSums<T, kColumns> rows(p.out, header.bias, tile.entry, tile.row + box * kBox + warp_row);
      rows.add_residuals();
      const char* const steps = tiles.stages + tiles.acquire() + box * kBox * kChunkBytes;
      multiply_box<T>(p.plan, rows.sums, steps, weights);
      rows.store();
    }
    tiles.advance();
    tiles.release_previous();
  });
}

// A block is [warps, lanes]. With one index for both, every role would hold it in a register.
template <class T, int kColumns>
__global__ void __launch_bounds__(kBlockThreads, 1)
    anti_alias_conv_kernel(const __grid_constant__ Layers layers) {
  static_assert(kMostMembers == 3);
  const Parameters& p =
      layers.of[(blockIdx.x >= layers.first_blocks[1]) + (blockIdx.x >= layers.first_blocks[2])];
  static_assert(sizeof(Header<T>) == Plan::kHeaderBytes);
  extern __shared__ __align__(128) char shared[];
  Header<T>& header = *reinterpret_cast<Header<T>*>(shared);
  const Plan& plan = p.plan;
  char* const stages = shared + Plan::kHeaderBytes;
  const WeightRing weights{stages, header.weights, plan.weights.stages, plan.weights.stage_bytes};
  const TileRing activated{stages + plan.weights.bytes(), header.activated, plan.activated.stages,
                           plan.activated.stage_bytes};
  const TileRing raw{activated.stages + plan.activated.bytes(), header.raw, plan.raw.stages,
                     plan.raw.stage_bytes};
  constexpr int kConsumerWarps = kConsumerThreads / kWarp;
  const int warp = __shfl_sync(kWholeWarp, threadIdx.y, 0);
  const int activator = warp - kWarpgroupWarps - kConsumerWarps;
  if (warp < 3 && cute::elect_one_sync()) {
    if (warp == 0) header.raw.init(kActivatorThreads);
    if (warp == 1) header.weights.init(kConsumerWarps);
    if (warp == 2) header.activated.init(kConsumerWarps, activated.count, kActivatorThreads);
  }
  __syncthreads();

  // The consumers take the registers that their sums need, and the activators the rest.
  constexpr int kConsumerRegisters = kColumns > 64 ? 88 : 80;
  constexpr int kProducerRegisters = 24, kLaunchRegisters = 72;
  constexpr int kActivatorRegisters =
      (7 * kLaunchRegisters - kProducerRegisters) / 3 - kConsumerRegisters;
  if (warp < kWarpgroupWarps) {
    set_registers<kLaunchRegisters, kProducerRegisters>();
    if (warp < 2 && cute::elect_one_sync()) {
      warp == 0 ? load_tiles<T>(p, raw) : load_weights(p, weights, kColumns * kSliceBytes);
    }
  } else if (activator < 0) {
    set_registers<kLaunchRegisters, kConsumerRegisters>();
    multiply_tiles<T, kColumns>(p, header, activated, weights, warp - kWarpgroupWarps);
  } else {
    set_registers<kLaunchRegisters, kActivatorRegisters>();
    activate_tiles(p, header, raw, activated, activator);
  }
}

Parameters make_parameters(const AntiAliasConvArgs& args, int first_block, int blocks) {
  const int64_t clip_boxes = ceil_div(args.y_steps, kBox), boxes = args.batch * clip_boxes;
  const int octets = args.inputs / 8;
  const Division paired(round_up(octets, 2));
  const bool fills_warps = Division(octets).runs.value() % 2 == 0;  // or one would be half idle
  return {Plan(args),
          args.x,
          static_cast<const char*>(args.weights.data),
          args.out,
          args.snake,
          BandedFilters(args.filters),
          int(args.x_steps),
          int(args.inputs),
          first_block,
          int(boxes / blocks),
          int(boxes % blocks),
          Divisor<uint32_t>(clip_boxes),
          paired,
          fills_warps ? Division(octets) : paired};
}

// The layers have one dtype, and equal columns.
void launch_layers(Executor stream, std::span<const AntiAliasConvArgs> members) {
  const auto blocks = share_blocks(members, device_attribute(cudaDevAttrMultiProcessorCount));
  Layers layers{};
  Grid grid{0, dim3(kWarp, kBlockThreads / kWarp)};
  for (size_t member = 0; member < kMostMembers; ++member) {
    layers.first_blocks[member] = grid.blocks;
    if (member >= members.size()) continue;
    layers.of[member] = make_parameters(members[member], grid.blocks, blocks[member]);
    grid.blocks += blocks[member];
    grid.shared_bytes = std::max<size_t>(grid.shared_bytes, layers.of[member].plan.shared_bytes());
  }
  const AntiAliasConvArgs& args = members[0];
  dispatch_float(args.dtype, [&]<class T>() {
    [&]<size_t... kIndices>(std::index_sequence<kIndices...>) {
      ((args.weights.columns == kAntiAliasColumns[kIndices]
            ? launch(anti_alias_conv_kernel<T, kAntiAliasColumns[kIndices]>, grid, stream, layers)
            : void()),
       ...);
    }(std::make_index_sequence<kAntiAliasColumns.size()>{});
  });
}

}  // namespace

void conv1d(Executor stream, std::span<const AntiAliasConvArgs> members) {
  const auto is_alike = [&](const AntiAliasConvArgs& args) {
    return args.dtype == members[0].dtype && args.weights.columns == members[0].weights.columns;
  };
  if (std::ranges::all_of(members, is_alike)) return launch_layers(stream, members);
  for (const AntiAliasConvArgs& args : members) launch_layers(stream, {&args, 1});
}

}  // namespace jaxkern::sm90
