// The anti-aliased Snake with both filters on tensor cores, from shared memory to shared memory.
//
// A warp streams along 16 channels, which are the rows of its products. Time comes in blocks of 8
// steps, and window w spans blocks w - 1 and w. The first product interpolates a window, and leaves
// its sums in the layout that the second takes as an operand. That one completes output block w - 1
// and begins block w. The three passes share this shape, as they do in stream.h.
//
// Instruction issue bounds the speed. On Hopper each of these products holds it up for as long as
// six other instructions would.
#pragma once

#include <cute/arch/copy_sm75.hpp>
#include <cute/arch/copy_sm90.hpp>

#include "ops/snake/activation.h"
#include "ops/snake/sm90/bands.cuh"
#include "sm90/pair.cuh"

namespace jaxkern::sm90 {

inline constexpr int kWarpChannels = 16;

// A warp's channels of one block. A lane has steps 2q and 2q + 1 of two channels: its rows 0 and 1.
template <class T>
struct SignalBlock {
  using Half = T;
  static constexpr int kParts = 1;

  uint32_t part[kParts][2];

  __device__ __forceinline__ static int channel(int row) {
    return threadIdx.x % kWarp / 4 + 8 * row;
  }

  // Which 8 of the 16 channels this lane's address is for.
  __device__ __forceinline__ static int address_octet() { return threadIdx.x / 8 % 2; }

  // The address that this lane passes below. `chunk(step, index)` is that of 16 bytes of its octet.
  template <class F>
  __device__ __forceinline__ static char* lane_address(F chunk) {
    return chunk(threadIdx.x % 8, 0);
  }

  __device__ __forceinline__ void load(const char* from, int) {
    cute::SM75_U16x4_LDSM_T::copy(*reinterpret_cast<const cute::uint128_t*>(from), part[0][0],
                                  part[0][1]);
  }

  __device__ __forceinline__ static void store(const MmaSums& y, char* to, int) {
    cute::SM90_U16x4_STSM_T::copy(Element<T>::pack(y[0], y[1]), Element<T>::pack(y[2], y[3]),
                                  *reinterpret_cast<cute::uint128_t*>(to));
  }
};

// It cannot be swizzled. The results are rounded to TF32, for a product to read.
template <>
struct SignalBlock<float> {
  using Half = BFloat16;
  static constexpr int kParts = 2;

  uint32_t part[kParts][2];

  __device__ __forceinline__ static int channel(int row) {
    return threadIdx.x % kWarp / 4 * 2 + row;
  }

  __device__ __forceinline__ static int address_octet() { return channel(0) / 8; }

  template <class F>
  __device__ __forceinline__ static char* lane_address(F chunk) {
    return chunk(threadIdx.x % 4 * 2, channel(0) / 4 % 2) + channel(0) % 4 * sizeof(float);
  }

  __device__ __forceinline__ void load(const char* from, int step_bytes) {
    const float2 early = *reinterpret_cast<const float2*>(from);
    const float2 late = *reinterpret_cast<const float2*>(from + step_bytes);
    const auto first = split<Half, kParts>(early.x, late.x);
    const auto second = split<Half, kParts>(early.y, late.y);
#pragma unroll
    for (int p = 0; p < kParts; ++p) part[p][0] = first[p], part[p][1] = second[p];
  }

  __device__ __forceinline__ static void store(const MmaSums& y, char* to, int step_bytes) {
    *reinterpret_cast<Pair<float>*>(to) = Pair<float>::operand(y[0], y[2]);
    *reinterpret_cast<Pair<float>*>(to + step_bytes) = Pair<float>::operand(y[1], y[3]);
  }
};

// How many bits of the activated samples the second filter reads.
enum class Decimation {
  kSplit,  // 17, as a high and a low bfloat16
  kTf32,   // 11, for two thirds of the time
};

// The matrices of one window.
template <Pass kPass, class H, Decimation kDecimation>
struct WindowBands {
  // The slope is more sensitive to the activation's argument than the value is.
  Band<H, kPass != Pass::kForward && std::is_same_v<H, BFloat16> ? 3 : 2> x;
  std::conditional_t<kPass == Pass::kForward, Bits128, Band<H, 2>> derivative;  // or padding
  std::conditional_t<kDecimation == Decimation::kSplit, Band<BFloat16, 2>, Tf32Band> out;

  __device__ __forceinline__ void fill(const BandedFilters& filters, WindowPlace at) {
    x.template fill<true>(filters.up, at);
    if constexpr (kPass == Pass::kCotangent) {
      derivative.template fill<true>(filters.down, at);
      out.template fill<false>(filters.up, at);
    } else {
      if constexpr (kPass == Pass::kTangent) derivative.template fill<true>(filters.up, at);
      out.template fill<false>(filters.down, at);
    }
  }
};

// A lane's place in a signal.
struct Cursor {
  char* at;
  int step_bytes;

  __device__ __forceinline__ char* take_block() {
    char* const block = at;
    at += kBlockSteps * step_bytes;
    return block;
  }
};

template <Pass kPass, class T, Decimation kDecimation>
class BandedSnake {
 public:
  using Block = SignalBlock<T>;
  using Bands = WindowBands<kPass, typename Block::Half, kDecimation>;

  // To produce blocks from b on: `x` is at block b - 1, and `y` at b. `y` may be the same as `x`.
  // The derivative has the layout of x.
  __device__ __forceinline__ BandedSnake(Cursor x, Cursor y, int derivative_offset = 0)
      : x_(x), y_(y), derivative_offset_(derivative_offset) {}

  SnakeActivation<kPass, typename Block::Half, float> activations[2];

  // Produces blocks [first, last). They may lie outside the row, where the inputs are ignored and
  // the outputs are zeros. `interior` is this lane's bands for any window that is clear of both
  // ends.
  __device__ __forceinline__ void run(const BandedFilters& filters, const Bands& interior,
                                      int first, int last, int length) {
    const int inside = length / kBlockSteps;  // windows from 1 up to this one are clear
    const auto is_clear = [&](int window) { return window >= 1 && window < inside; };
    MmaSums y[1];
    load(older_), load(newer_);
    const Bands opening = is_clear(first) ? interior : enter_edge(filters, first, length);
    filter(opening, older_, {newer_}, y);
    if (first > 0) activations[0].sums = activations[1].sums = {};  // the run before counts those

#pragma unroll 1
    for (int window = first + 1; window <= last;) {
      if (!is_clear(window)) {
        step_at_edge(filters, window++, length);
        continue;
      }
      const Bands bands = interior;
      const int stop = min(last + 1, inside);
#pragma unroll 1
      for (; window + 1 < stop; window += 2) step<2>(bands);
      if (window < stop) step<1>(bands), ++window;
    }
  }

  // The bands' zeros turn a NaN or an infinity into NaNs all through its windows. This may also be
  // true of outputs that are merely huge.
  __device__ __forceinline__ bool may_have_spread_nan() const { return !isfinite(probe_); }

 private:
  static constexpr int kInputs = kPass == Pass::kForward ? 1 : 2;

  struct Inputs {
    Block of[kInputs];  // x, then the derivative
  };

  __device__ __forceinline__ void load(Inputs& inputs) {
    const char* const x = x_.take_block();
#pragma unroll
    for (int i = 0; i < kInputs; ++i) inputs.of[i].load(x + i * derivative_offset_, x_.step_bytes);
  }

  __device__ __forceinline__ void store(const MmaSums& y) {
    Block::store(y, y_.take_block(), y_.step_bytes);
  }

  // One window's products each wait for the one before, so two windows at once are faster.
  template <int kCount>
  __device__ __forceinline__ void step(const Bands& bands) {
    Inputs blocks[kCount];
    MmaSums y[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) load(blocks[i]);
    filter(bands, newer_, blocks, y);
    newer_ = blocks[kCount - 1];
#pragma unroll
    for (int i = 0; i < kCount; ++i) store(y[i]);
  }

  __device__ __forceinline__ void step_at_edge(const BandedFilters& filters, int window,
                                               int length) {
    older_ = newer_;
    load(newer_);
    MmaSums y[1] = {};
    if (window >= 0 && (window - 1) * kBlockSteps < length) {
      const Bands bands = enter_edge(filters, window, length);
      filter(bands, older_, {newer_}, y);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) y[0][i] = is_in_row(window - 1, i % 2, length) ? y[0][i] : 0;
    store(y[0]);
  }

  // Whether that block's step 2q + c is in the row.
  __device__ __forceinline__ static bool is_in_row(int block, int c, int length) {
    return unsigned(block * kBlockSteps + threadIdx.x % 4 * 2 + c) < unsigned(length);
  }

  // Clears the window's inputs that lie outside the row, which may be NaN, and returns its bands.
  __device__ __forceinline__ Bands enter_edge(const BandedFilters& filters, int window,
                                              int length) {
    const auto clear_outside = [&](Inputs& inputs, int block) {
      const uint32_t kept =
          is_in_row(block, 0, length) * 0xffffu | is_in_row(block, 1, length) * 0xffff0000u;
#pragma unroll
      for (Block& input : inputs.of) {
#pragma unroll
        for (auto& rows : input.part) rows[0] &= kept, rows[1] &= kept;
      }
    };
    clear_outside(older_, window - 1), clear_outside(newer_, window);
    Bands bands;
    bands.fill(filters, WindowPlace::of(window, length));
    return bands;
  }

  // The small terms come first, since tensor cores truncate as they add.
  template <class H, int kSignalParts, int kParts>
  __device__ __forceinline__ static void multiply(MmaSums& sums, const MmaA (&signal)[kSignalParts],
                                                  const Band<H, kParts>& band, int half) {
    if constexpr (kSignalParts > 1) mma<H>(sums, signal[1], band.part[0][half]);
#pragma unroll
    for (int p = kParts - 1; p >= 0; --p) mma<H>(sums, signal[0], band.part[p][half]);
  }

  template <class Band>
  __device__ __forceinline__ static void interpolate(MmaSums (&fast)[2], const Block& older,
                                                     const Block& newer, const Band& band) {
    MmaA window[Block::kParts];
#pragma unroll
    for (int i = 0; i < 4 * Block::kParts; ++i) {
      window[i / 4][i % 4] = (i % 4 < 2 ? older : newer).part[i / 4][i % 2];
    }
    multiply(fast[0], window, band, 0), multiply(fast[1], window, band, 1);
  }

  __device__ __forceinline__ static void decimate(MmaSums& now, MmaSums& next,
                                                  const MmaSums (&fast)[2],
                                                  const Band<BFloat16, 2>& band) {
    MmaA window[2];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const auto parts = split<BFloat16, 2>(fast[i / 2][i % 2 * 2], fast[i / 2][i % 2 * 2 + 1]);
      window[0][i] = parts[0], window[1][i] = parts[1];
    }
    multiply(next, window, band, 1), multiply(now, window, band, 0);
  }

  __device__ __forceinline__ static void decimate(MmaSums& now, MmaSums& next,
                                                  const MmaSums (&fast)[2], const Tf32Band& band) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      mma_tf32(next, fast[half], band.part[half][1]), mma_tf32(now, fast[half], band.part[half][0]);
    }
  }

  // Gives the output block that each window completes. A window ends with each of `blocks`.
  template <int kCount>
  __device__ __forceinline__ void filter(const Bands& bands, const Inputs& before,
                                         const Inputs (&blocks)[kCount], MmaSums (&y)[kCount]) {
    MmaSums u[kCount][2] = {}, derivative[kCount][2] = {};
#pragma unroll
    for (int w = 0; w < kCount; ++w) {
      const Inputs& older = w ? blocks[w - 1] : before;
      interpolate(u[w], older.of[0], blocks[w].of[0], bands.x);
      if constexpr (kInputs > 1) {
        interpolate(derivative[w], older.of[1], blocks[w].of[1], bands.derivative);
      }
    }
#pragma unroll
    for (int w = 0; w < kCount; ++w) {
      MmaSums v[2];
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        v[i / 4][i % 4] = activations[i / 2 % 2](u[w][i / 4][i % 4], derivative[w][i / 4][i % 4]);
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) y[w][i] = pending_[i], pending_[i] = 0;
      decimate(y[w], pending_, v, bands.out);
      probe_ = fmaf(y[w][0], y[w][2], probe_);
    }
  }

  Cursor x_, y_;
  const int derivative_offset_;
  Inputs older_, newer_;  // the last two blocks that were loaded
  MmaSums pending_ = {};
  float probe_ = 0;
};

}  // namespace jaxkern::sm90
