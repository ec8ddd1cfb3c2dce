// The portable matrix product: float32 multiply-adds from double-buffered shared-memory tiles.
//
// A thread sums 4 × 4 patches of the result: one or two down, and two across, half a tile apart. In
// a gated product the left half of a tile holds value columns and the right half the same columns
// of the gate, so a thread has both. Issuing the multiply-adds bounds its speed.
#include "jaxkern/cuda/launch.cuh"
#include "jaxkern/divisor.h"
#include "jaxkern/vector.h"
#include "ops/matmul/matmul.h"

namespace jaxkern {
namespace {

using Four = Vector<float, 4>;

template <int kSide_, int kPatchesDown_, int kBlocksPerSm_>
struct Tile {
  static constexpr int kSide = kSide_, kPatchesDown = kPatchesDown_, kBlocksPerSm = kBlocksPerSm_;
  static constexpr int kDepth = kPatchesDown == 2 ? 8 : 16;  // what the spare registers can hold
  static constexpr int kAcross = kSide / 8, kThreads = kAcross * kSide / (4 * kPatchesDown);
  // With registers to spare, each step's products are summed apart first. That is more accurate.
  static constexpr bool kSumsInSteps = kPatchesDown == 1;
  using Panel = float[kDepth][kSide + 4];  // padded against bank conflicts when transposing
};

using LargeTile = Tile<128, 2, 2>;
using SmallTile = Tile<64, 1, 3>;  // for results that large tiles would not spread over the GPU

// Moves one operand's panels into shared memory through registers, four elements at a time.
template <class T, class Tile>
class PanelLoader {
 public:
  // `locate(i)` gives the matrix that the panel's line i comes from, and its line in that matrix.
  template <class Locate>
  __device__ __forceinline__ PanelLoader(bool along_k, int64_t entry, int64_t lines, Locate locate)
      : along_k_(along_k) {
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const auto [matrix, line] = locate(line_of(i));
      from_[i] = along_k ? matrix->template at<T>(entry, line, k_of(i))
                         : matrix->template at<T>(entry, k_of(i), line);
      const bool aligned = reinterpret_cast<uintptr_t>(from_[i]) % sizeof(Elements) == 0;
      lines_[i] = std::min<int64_t>(lines - line, 4);
      all_whole_ &= aligned && lines_[i] >= (along_k ? 1 : 4);
      step_ = along_k ? Tile::kDepth : Tile::kDepth * matrix->pitch;
    }
  }

  // Starts loading the next panel, where `k_left` steps of the sum remain. The rest is zeros.
  __device__ __forceinline__ void fetch(int k_left) {
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      if (all_whole_ && k_left >= Tile::kDepth) {
        held_[i] = Elements::load(from_[i]);
      } else {
        const int k = k_left - k_of(i), count = min(k, lines_[i]) <= 0 ? 0
                                                : along_k_             ? k
                                                                       : lines_[i];
#pragma unroll
        for (int j = 0; j < 4; ++j) held_[i][j] = j < count ? from_[i][j] : T{};
      }
      from_[i] += step_;
    }
  }

  __device__ __forceinline__ void store(typename Tile::Panel& panel) const {
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const Four four{float(held_[i][0]), float(held_[i][1]), float(held_[i][2]),
                      float(held_[i][3])};
      float* const to = &panel[k_of(i)][line_of(i)];
      if (along_k_) {
#pragma unroll
        for (int j = 0; j < 4; ++j) to[j * std::size(panel[0])] = four[j];
      } else {
        four.store(to);
      }
    }
  }

 private:
  using Elements = Vector<T, 4>;
  static constexpr int kLoads = Tile::kSide * Tile::kDepth / 4 / Tile::kThreads;

  // Load i is 8 steps further along the sum than load i - 1.
  static_assert(Tile::kThreads * 4 == Tile::kSide * 8);
  __device__ __forceinline__ int k_of(int i) const {
    return 8 * i + (along_k_ ? threadIdx.x % 2 * 4 : threadIdx.x / (Tile::kSide / 4));
  }
  __device__ __forceinline__ int line_of(int) const {
    return along_k_ ? threadIdx.x / 2 : threadIdx.x % (Tile::kSide / 4) * 4;
  }

  bool along_k_, all_whole_ = true;
  int64_t step_;
  const T* from_[kLoads];
  int lines_[kLoads];
  Elements held_[kLoads];
};

// Where a block's tile starts.
struct Corner {
  int64_t entry, top, left;
};

// blockIdx.x, in a form that the compiler must read anew each time.
__device__ __forceinline__ unsigned fresh_block_index() {
  unsigned index;
  asm volatile("mov.u32 %0, %%ctaid.x;" : "=r"(index));
  return index;
}

struct Line {
  const Matrix* matrix;
  int64_t line;
};

template <class T, class Tile>
__global__ void __launch_bounds__(Tile::kThreads, Tile::kBlocksPerSm)
    matmul_shared_kernel(const __grid_constant__ MatmulArgs args, Divisor<uint32_t> across,
                         Divisor<uint32_t> down) {
  constexpr int kHalf = Tile::kSide / 2, kRows = 4 * Tile::kPatchesDown;
  __shared__ __align__(16) typename Tile::Panel a_panels[2], b_panels[2];
  const auto locate = [&] {
    const auto [rest, tile_column] = across.divide(fresh_block_index());
    const auto [entry, tile_row] = down.divide(rest);
    return Corner{entry, int64_t{tile_row} * Tile::kSide,
                  int64_t{tile_column} * (args.out.gated() ? kHalf : Tile::kSide)};
  };

  const Corner first = locate();
  PanelLoader<T, Tile> a(!args.a_transposed, first.entry, args.out.m,
                         [&](int i) { return Line{&args.a, first.top + i}; });
  PanelLoader<T, Tile> b(args.b_transposed, first.entry, args.out.n, [&](int i) {
    return args.out.gated() && i >= kHalf ? Line{&args.b[1], first.left + i - kHalf}
                                          : Line{&args.b[0], first.left + i};
  });
  const int row = threadIdx.x / Tile::kAcross * 4, column = threadIdx.x % Tile::kAcross * 4;

  Four sums[kRows][2] = {};
  const auto fetch = [&](unsigned panels_left) {
    const int last = (unsigned(args.k) - 1) % Tile::kDepth + 1;
    const int depth = panels_left > 1 ? Tile::kDepth : panels_left * last;
    a.fetch(depth), b.fetch(depth);
  };
  unsigned panels = ceil_div(args.k, Tile::kDepth);
  fetch(panels);
  for (; panels > 0; --panels) {
    const int buffer = panels % 2;
    a.store(a_panels[buffer]);
    b.store(b_panels[buffer]);
    __syncthreads();
    fetch(panels - 1);

    Four step[kRows][2] = {};
    auto& target = Tile::kSumsInSteps ? step : sums;
#pragma unroll
    for (int k = 0; k < Tile::kDepth; ++k) {
      const float *const as = &a_panels[buffer][k][row], *const bs = &b_panels[buffer][k][column];
      const Four b_values[2] = {Four::load(bs), Four::load(bs + kHalf)};
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        const float a_value = Four::load(as + i / 4 * kHalf)[i % 4];
#pragma unroll
        for (int j = 0; j < 8; ++j) target[i][j / 4][j % 4] += a_value * b_values[j / 4][j % 4];
      }
    }
    if constexpr (Tile::kSumsInSteps) {
#pragma unroll
      for (int i = 0; i < kRows * 8; ++i)
        sums[i / 8][i / 4 % 2][i % 4] += step[i / 8][i / 4 % 2][i % 4];
    }
  }

  const auto [entry, top, left] = locate();  // again, since the loop has no registers to spare
  // One copy of the epilogue's code serves all rows, which move up to it in turn.
#pragma unroll 1
  for (int i = 0; i < kRows; ++i) {
    const int64_t y_row = top + row + i / 4 * kHalf + i % 4;
    if (y_row >= args.out.m) break;
#pragma unroll 1
    for (int half = 0; half < 2 / args.out.sides(); ++half) {
      FourColumns<T>::finish(args.out, entry, y_row, left + column + half * kHalf,
                             half ? sums[0][1] : sums[0][0], sums[0][1]);
    }
#pragma unroll
    for (int r = 1; r < kRows; ++r) sums[r - 1][0] = sums[r][0], sums[r - 1][1] = sums[r][1];
  }
}

template <class Tile>
int64_t tiles_across(const MatmulArgs& args) {
  return ceil_div(args.out.n, args.out.gated() ? Tile::kSide / 2 : Tile::kSide);
}

template <class Tile>
int64_t count_tiles(const MatmulArgs& args) {
  return args.out.batch * ceil_div(args.out.m, Tile::kSide) * tiles_across<Tile>(args);
}

template <class T, class Tile>
void launch_tiles(cudaStream_t stream, const MatmulArgs& args) {
  require(args.k / Tile::kDepth < UINT32_MAX, "too large: a sum of ", args.k);
  launch(matmul_shared_kernel<T, Tile>, {count_tiles<Tile>(args), Tile::kThreads}, stream, args,
         Divisor<uint32_t>(tiles_across<Tile>(args)),
         Divisor<uint32_t>(ceil_div(args.out.m, Tile::kSide)));
}

}  // namespace

void matmul_shared(Executor stream, const MatmulArgs& args) {
  dispatch_float(args.dtype, [&]<class T>() {
    if (count_tiles<SmallTile>(args) == 0) return;
    const bool fills_gpu =
        count_tiles<LargeTile>(args) >= device_attribute(cudaDevAttrMultiProcessorCount);
    const bool large = fills_gpu && std::min(args.out.m, args.out.n) > SmallTile::kSide;
    (large ? launch_tiles<T, LargeTile> : launch_tiles<T, SmallTile>)(stream, args);
  });
}

}  // namespace jaxkern
