// The anti-aliased Snake, its tangent and its cotangent, for 16-bit signals with channels last.
//
// A block loads a tile of 64 channels by TMA. Each of its four warps streams down 16 of them, in
// place, and the block stores the tile. Blocks in different phases share a multiprocessor. With the
// filters on tensor cores, memory bounds all three passes.
#include "ops/snake/addend.cuh"
#include "ops/snake/sm90/banded.cuh"
#include "ops/snake/sm90/kernel.h"
#include "ops/snake/stream.h"
#include "ops/snake/sums.cuh"
#include "sm90/roles.cuh"
#include "sm90/tma.cuh"

namespace jaxkern::sm90 {
namespace {

constexpr int kThreads = kBox / kWarpChannels * kWarp;
// Longer tiles repeat less work, but are no faster.
constexpr int kTileSteps = SnakeArgs::kLeastChunkBytes / 2;
constexpr int kTileLines = kTileSteps + 2 * kBlockSteps, kTileBytes = kTileLines * kLineBytes;

template <Pass kPass>
constexpr int kTiles = kPass == Pass::kForward ? 1 : 2;
template <Pass kPass>
constexpr int kResidentBlocks = kPass == Pass::kForward ? 7 : 4;

struct Member {
  CUtensorMap x, derivative, addend, out;
  SnakeArgs args;
};

template <Pass kPass>
struct Parameters {
  static constexpr int kMembers = kPass == Pass::kForward ? kMostMembers : 1;

  Member members[kMembers];  // by blockIdx.y. They have one shape.
  BandedFilters bands;
  StreamFilters<2> stream;
  Divisor<uint32_t> slices, chunks;  // tiles across the channels and along time

  __device__ __forceinline__ const Member& own() const {
    return members[kMembers > 1 ? blockIdx.y : 0];
  }
};

// The tile of x follows it, and then the derivative's.
template <class Snake>
struct alignas(1024) Header {
  typename Snake::Bands interior[kWarp];
  LoadBarrier landed;
};

// Swizzled as TMA expects.
__device__ __forceinline__ char* chunk_at(char* tile, int line, int index) {
  return tile + line * kLineBytes + (index ^ line % 8) * kChunkBytes;
}

// Does one channel of a tile again on ordinary cores, where a NaN spreads no further than it must.
template <Pass kPass, class T>
__device__ __forceinline__ void redo_channel(const Parameters<kPass>& p, char* tile, Corner corner,
                                             int channel, int length) {
  const SnakeArgs& args = p.own().args;
  const int64_t inner = args.rows.inner, column = corner.column + channel;
  const int left = length - corner.line;
  if (column >= inner || left <= 0) return;
  const auto load = [&](int step) {
    const int64_t time = corner.line + min(step, left - 1);
    const int64_t at = (corner.entry * args.rows.length + time) * inner + column;
    const auto read = [&](const void* from) { return float(static_cast<const T*>(from)[at]); };
    return Sample<float>{read(args.x), kPass == Pass::kForward ? 0 : read(args.derivative)};
  };
  SnakeStream<kPass, 2, T, float> stream(
      p.stream, load_coefficients<kPass>(args, corner.entry * inner + column));
  stream.start({corner.line == 0 ? 0 : Place::kFar, left - 1}, load);
#pragma unroll 1
  for (int step = 0; step < min(left, kTileSteps); ++step) {
    T* const eight = reinterpret_cast<T*>(chunk_at(tile, step, channel / 8));
    eight[channel % 8] = T(stream.step(load(step + kReach<2>), {Place::kFar, left - 3 - step}));
  }
}

// The four lanes of a quad share a row.
__device__ __forceinline__ ParameterSums<float> add_quad(ParameterSums<float> sums) {
#pragma unroll
  for (int distance = 1; distance < 4; distance *= 2) {
    sums.alpha += __shfl_xor_sync(kWholeWarp, sums.alpha, distance);
    sums.beta += __shfl_xor_sync(kWholeWarp, sums.beta, distance);
  }
  return sums;
}

template <Pass kPass, class T, class Snake>
__global__ void __launch_bounds__(kThreads, kResidentBlocks<kPass>)
    banded_snake_kernel(const __grid_constant__ Parameters<kPass> p) {
  using Block = typename Snake::Block;
  extern __shared__ __align__(1024) char shared[];
  auto& [interior, landed] = *reinterpret_cast<Header<Snake>*>(shared);
  char* const tile = shared + sizeof(Header<Snake>);
  const Member& own = p.own();
  const SnakeArgs& args = own.args;
  const bool has_addend = kPass == Pass::kCotangent && args.addend;
  const int warp = warp_index(), lane = threadIdx.x % kWarp;

  // From the end, which the kernel before wrote last and the L2 cache may still hold.
  const auto [rest, slice] = p.slices.divide(gridDim.x - 1 - blockIdx.x);
  const auto [entry, chunk] = p.chunks.divide(rest);
  const Corner corner{int(slice) * kBox, int(chunk) * kTileSteps, int(entry)};
  if (threadIdx.x == 0) {
    landed.init(1);
    cutlass::arch::fence_barrier_init();
    landed.arrive_and_expect_tx(kTiles<kPass> * kTileBytes);
    const Corner with_halo{corner.column, corner.line - kBlockSteps, corner.entry};
    tma_load(own.x, landed, tile, with_halo);
    if constexpr (kPass != Pass::kForward)
      tma_load(own.derivative, landed, tile + kTileBytes, with_halo);
    if (has_addend) tma_prefetch(own.addend, corner);
  }
  if (warp == 1 + blockIdx.x % 3) interior[lane].fill(p.bands, WindowPlace::interior());

  const int channels = args.rows.inner, first_channel = corner.column + warp * kWarpChannels;
  const int64_t first_row = int64_t{corner.entry} * channels;
  const int length = args.length_of(first_row);
  const auto own_chunk = [&](int line, int) {
    return chunk_at(tile, line, 2 * warp + Block::address_octet());
  };
  const Cursor cursor{Block::lane_address(own_chunk), kLineBytes};
  Snake snake(cursor, cursor, kTileBytes);
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    const int channel = min(first_channel + Block::channel(row), channels - 1);
    snake.activations[row].k = load_coefficients<kPass>(args, first_row + channel);
  }
  __syncthreads();
  landed.wait(0);

  if (first_channel < channels) {
    const int end = min(corner.line + kTileSteps, int(args.rows.length));
    snake.run(p.bands, interior[lane], corner.line / kBlockSteps, ceil_div(end, kBlockSteps),
              length);
#pragma unroll
    for (int row = 0; kPass == Pass::kCotangent && args.partial_sums && row < 2; ++row) {
      const ParameterSums<float> sums = add_quad(snake.activations[row].sums);
      const int channel = first_channel + Block::channel(row);
      if (lane % 4 == 0 && channel < channels) {
        store_chunk_sums(args, first_row + channel, chunk, p.chunks.value(), sums);
      }
    }
    __syncwarp();
    if (__any_sync(kWholeWarp, snake.may_have_spread_nan()) && lane < kWarpChannels) {
      redo_channel<kPass, T>(p, tile, corner, warp * kWarpChannels + lane, length);
    }
  }

  cute::tma_store_fence();
  __syncthreads();
  if (has_addend) {  // it takes the derivative's place
    if (threadIdx.x == 0) {
      landed.arrive_and_expect_tx(kTileSteps * kLineBytes);
      tma_load(own.addend, landed, tile + kTileBytes, corner);
    }
    landed.wait(1);
    add_tile(reinterpret_cast<T*>(tile), reinterpret_cast<T*>(tile + kTileBytes), kTileSteps * kBox,
             threadIdx.x, kThreads);
    cute::tma_store_fence();
    __syncthreads();
  }
  if (threadIdx.x == 0 && args.out) {
    tma_store(own.out, tile, corner);
    cute::tma_store_wait<0>();
  }
}

template <Pass kPass, class T, Decimation kDecimation = Decimation::kSplit>
void launch_tiles(Executor stream, std::span<const SnakeArgs> members,
                  const SnakeFilters& filters) {
  using Snake = BandedSnake<kPass, T, kDecimation>;
  const SnakeArgs& args = members[0];
  const auto [outer, length, inner] = args.rows;
  const auto map = [&](const void* data, int box_lines) {
    const Matrix matrix{const_cast<void*>(data), inner, length * inner};
    return data ? make_tensor_map<T>(matrix, outer, length, inner, box_lines) : CUtensorMap{};
  };
  const int64_t slices = ceil_div(inner, kBox), chunks = ceil_div(length, kTileSteps);
  args.require_slots(chunks);
  Parameters<kPass> parameters{{},
                               BandedFilters(filters),
                               StreamFilters<2>(filters),
                               Divisor<uint32_t>(slices),
                               Divisor<uint32_t>(chunks)};
  std::ranges::transform(members, parameters.members, [&](const SnakeArgs& each) {
    return Member{map(each.x, kTileLines), map(each.derivative, kTileLines),
                  map(each.addend, kTileSteps), map(each.out, kTileSteps), each};
  });
  const size_t shared_bytes = sizeof(Header<Snake>) + kTiles<kPass> * kTileBytes;
  const Grid grid{.blocks = outer * chunks * slices,
                  .threads = kThreads,
                  .shared_bytes = shared_bytes,
                  .copies = unsigned(members.size())};
  launch(banded_snake_kernel<kPass, T, Snake>, grid, stream, parameters);
  finish_parameter_cotangents(stream, args, chunks);
}

}  // namespace

void anti_alias_snakes(Executor stream, std::span<const SnakeArgs> members,
                       const SnakeFilters& filters) {
  const SnakeArgs& args = members[0];
  const bool is_bfloat16 = args.dtype == DType::kBFloat16;
  if (is_bfloat16 && args.pass == Pass::kForward && args.may_use_tf32) {
    return launch_tiles<Pass::kForward, BFloat16, Decimation::kTf32>(stream, members, filters);
  }
  dispatch_pass(args.pass, [&]<Pass kPass>() {
    (is_bfloat16 ? launch_tiles<kPass, BFloat16> : launch_tiles<kPass, Float16>)(stream, members,
                                                                                 filters);
  });
}

}  // namespace jaxkern::sm90
