// Runs the epilogue on wgmma's sums, where they lie in registers.
//
// A warp has 16 rows of each box of 64 by 64, and takes one box at a time. Of each, a
// thread has 32 values: value 4j + 2h + c is at row lane / 4 + 8h, column 8j + 2 (lane % 4) + c.
// A gated tile has the value's columns in its left half and the gate's in its right.
#pragma once

#include <cute/arch/copy_sm75.hpp>
#include <cute/arch/copy_sm90.hpp>
#include <functional>

#include "jaxkern/epilogue.h"
#include "sm90/pair.cuh"
#include "sm90/roles.cuh"
#include "sm90/schedule.cuh"
#include "sm90/tma.cuh"

namespace jaxkern::sm90 {

inline constexpr int kWarpRows = kBox / kWarpgroupWarps, kBoxValues = kWarpRows * kBox / kWarp;

// One warp's rows of a box, on their way in or out.
struct alignas(1024) Staging {
  cute::uint128_t chunks[kWarpRows][8];

  // Swizzled as TMA expects.
  __device__ __forceinline__ cute::uint128_t& at(int row, int chunk) {
    return chunks[row][chunk ^ (row % 8)];
  }

  // This lane's address for an ldmatrix or stmatrix of those 16 columns.
  __device__ __forceinline__ cute::uint128_t& sixteen(int index) {
    const int lane = threadIdx.x % kWarp;
    return at(lane % kWarpRows, 2 * index + lane / kWarpRows);
  }

  // This thread has 8 values in those 16 columns of T. Each becomes `f(value, element)`.
  template <class T, class F>
  __device__ __forceinline__ void combine_sixteen(int index, float* values, F f) {
    Pair<T> pairs[4];
    if constexpr (std::is_same_v<T, float>) {
      const int lane = threadIdx.x % kWarp;
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        auto& chunk = at(lane / 4 + j % 2 * 8, 4 * index + j / 2 * 2 + lane / 2 % 2);
        pairs[j] = reinterpret_cast<Pair<T>*>(&chunk)[lane % 2];
      }
    } else {
      cute::SM75_U32x4_LDSM_N::copy(sixteen(index), pairs[0].bits, pairs[1].bits, pairs[2].bits,
                                    pairs[3].bits);
    }
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const float2 pair = pairs[j].floats();
      values[2 * j] = f(values[2 * j], pair.x), values[2 * j + 1] = f(values[2 * j + 1], pair.y);
    }
  }

  // Waits for the warp's reads, which could otherwise still be queued when TMA next writes here.
  __device__ __forceinline__ static void release() {
    cute::tma_store_fence();
    __syncwarp();
  }

  // Stores a box whose 16-bit values 2i and 2i + 1 are `pair(i)`. The warp has kStagings of these,
  // which it must use in turn.
  template <int kStagings, class F>
  __device__ __forceinline__ void send(const CUtensorMap& map, Corner to, F pair) {
    cute::tma_store_wait<kStagings - 1>();
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      cute::SM90_U32x4_STSM_N::copy(pair(4 * i), pair(4 * i + 1), pair(4 * i + 2), pair(4 * i + 3),
                                    sixteen(i));
    }
    cute::tma_store_fence();
    __syncwarp();
    if (threadIdx.x % kWarp == 0) tma_store(map, this, to);
  }
};

// One consumer's biases for its tile. They must start as zeros.
struct Biases {
  float2 pair[kWarpgroup];

  __device__ __forceinline__ void clear() { pair[threadIdx.x % kWarpgroup] = {}; }
};

// A thread's part in filling those: two columns, which it loads before the main loop.
template <class T>
class BiasPair {
 public:
  __device__ __forceinline__ void request(const Epilogue& out, int side, int entry, int column) {
    if (is_float(out)) {
      bits_ = *reinterpret_cast<const float2*>(out.bias[side].at<float>(entry, 0, column));
    } else {
      bits_.x = *reinterpret_cast<const float*>(out.bias[side].at<T>(entry, 0, column));
    }
  }

  __device__ __forceinline__ void publish(const Epilogue& out, float2* biases, int consumer) const {
    sync_consumer(consumer);  // the last tile's have been read
    biases[threadIdx.x % kWarpgroup] = floats(out);
    sync_consumer(consumer);
  }

 private:
  __device__ __forceinline__ static bool is_float(const Epilogue& out) {
    return std::is_same_v<T, float> || out.float_bias;
  }

  __device__ __forceinline__ float2 floats(const Epilogue& out) const {
    if constexpr (!std::is_same_v<T, float>) {
      if (!is_float(out)) return Element<T>::unpack(bit_cast<uint32_t>(bits_.x));
    }
    return bits_;
  }

  float2 bits_ = {};  // to convert them early would be to wait for the load
};

// TMA moves the 16-bit results and residual. A float32 residual it only prefetches.
struct EpilogueMaps {
  CUtensorMap y, z[2], residual;

  // Of that much of each result.
  template <class T>
  static EpilogueMaps make(const Epilogue& out, int64_t rows, int64_t columns) {
    const auto map = [&](const Matrix& matrix) {
      return matrix.data ? make_tensor_map<T>(matrix, out.batch, rows, columns, kWarpRows)
                         : CUtensorMap{};
    };
    const auto stored = [&](const Matrix& matrix) {
      return out.float_result ? CUtensorMap{} : map(matrix);
    };
    return {stored(out.y), {stored(out.z[0]), stored(out.z[1])}, map(out.residuals[0])};
  }
};

// For results whose rows hold several parts of `out.n` columns, side by side. The last row may have
// only the first few. The other parts are then a row shorter, and need maps of their own.
struct PartedMaps {
  EpilogueMaps of[2];  // the longer parts, and the shorter
  int parts, longer_columns;

  template <class T>
  static PartedMaps make(const Epilogue& out, int parts, int longer_parts) {
    const auto longer = EpilogueMaps::make<T>(out, out.m, longer_parts * out.n);
    const bool has_shorter = longer_parts < parts && out.m > 1;
    return {{longer, has_shorter ? EpilogueMaps::make<T>(out, out.m - 1, parts * out.n) : longer},
            parts,
            int(longer_parts * out.n)};
  }
};

// A consumer has kBoxesDown rows of boxes, of kColumns. Those are a multiple of 64, or all there
// are. A warp may have kStagings stores in flight. The results of a tile that is never gated
// must be of type T, and its 16-bit residual passes through the staging. kIsLinear promises that
// `out.is_linear()`, and that the sums include the residuals. `out` may have a scale or lengths
// only if kMayRescale.
template <class T, int kColumns, int kStagings, int kBoxesDown = 1, bool kMayBeGated = true,
          bool kIsLinear = false, bool kMayRescale = false>
class TileEpilogue {
 public:
  using Sums = float[kBoxesDown][kColumns / 2];
  using Maps = std::conditional_t<kMayBeGated, EpilogueMaps, PartedMaps>;

  // `staging` is this warp's. A 16-bit residual needs one more than kStagings, and a barrier.
  __device__ __forceinline__ TileEpilogue(const Epilogue& out, const Maps& maps, Staging* staging,
                                          Biases& biases, int consumer,
                                          LoadBarrier* residual_landed = nullptr)
      : out_(out),
        maps_(maps),
        staging_(staging),
        biases_(biases.pair),
        consumer_(consumer),
        residual_landed_(residual_landed) {}

  // Before the main loop, which hides the latency of the bias. This consumer's first row of boxes
  // is the tile's number `box_row`. The tile lies in that `part` of the results' rows.
  // `in_bias(column)` is where the bias has that column.
  template <class InBias = std::identity>
  __device__ __forceinline__ void begin(Position tile, int box_row, int part = 0,
                                        InBias in_bias = {}) {
    tile_ = tile;
    tile_.entry += tile.split * out_.batch;
    // Only the residual's copies gain from a row that is known to be the same across the warp.
    const unsigned warp = kMayBeGated ? threadIdx.x / kWarp : warp_index();
    tile_.row += box_row * kBox + warp % kWarpgroupWarps * kWarpRows;
    shift_ = part * int(out_.n);
    if (!kIsLinear && out_.residual_count) request_residual();
    const int column = 2 * (threadIdx.x % kWarpgroup),
              side = out_.gated() && column >= kColumns / 2;
    const int first = tile.column + column - side * kColumns / 2;
    if (has_bias() && column < kColumns && first < out_.n) {
      bias_.request(out_, side, tile.entry, in_bias(first));
    }
  }

  __device__ __forceinline__ void finish(const Sums& sums) {
    if (has_bias()) bias_.publish(out_, biases_, consumer_);
    if constexpr (kMayBeGated) {
      if (tile_.row < out_.m) finish_gated(sums);
    } else {
      if (tile_.row < rows()) kIsLinear ? finish_linear(sums) : finish_plain(sums);
      __syncwarp();  // so that the compiler keeps the main loop's state in uniform registers
    }
  }

  // Shared memory must outlive the stores that read it.
  __device__ __forceinline__ void drain() { cute::tma_store_wait<0>(); }

 private:
  static constexpr int kBoxesAcross = (kColumns + kBox - 1) / kBox;
  static constexpr bool kIsHalf = !std::is_same_v<T, float>;
  using Values = float[kBoxValues];

  // One box of y, as `Epilogue::finish` sees it, apart from where its sums are.
  struct BoxFragment {
    TileEpilogue& tile;
    int box, column;

    __device__ __forceinline__ void save(int side, const Values& values) const {
      tile.store(values, tile.maps().z[side], tile.out_.z[side], column);
    }
    __device__ __forceinline__ void combine(Values& values) const {
      if (tile.out_.residual_count) tile.add_residual(values, box, column);
      if constexpr (kMayRescale) {
        if (tile.out_.rescales()) tile.rescale(values, tile.kept_rows());
      }
    }
    __device__ __forceinline__ void store(const Values& values) const {
      tile.store(values, tile.maps().y, tile.out_.y, column);
    }
  };

  struct GatedFragment : BoxFragment {
    static constexpr bool kHasGate = true;
    const Sums& sums;
    int boxes;  // of each side

    template <class F>
    __device__ __forceinline__ void for_each(int side, F f) const {
      this->tile.template take<0, kBoxesAcross>(sums, side * boxes + this->box, f);
    }
    template <class F>
    __device__ __forceinline__ void for_each_value(F f) const {
      this->tile.template take<0, kBoxesAcross / 2>(sums, this->box, f);
    }
  };

  struct PlainFragment : BoxFragment {
    static constexpr bool kHasGate = false;
    const Values& z;

    template <class F>
    __device__ __forceinline__ void for_each(int, F f) const {
#pragma unroll
      for (int i = 0; i < kBoxValues; ++i) f(i, z[i]);
    }
  };

  // Neither loop is unrolled: the code runs once for each tile, and would miss the instruction
  // cache.
  __device__ __forceinline__ void finish_gated(const Sums& sums) {
    static_assert(kBoxesDown == 1);
    const int boxes = out_.gated() ? kBoxesAcross / 2 : kBoxesAcross;
#pragma unroll 1
    for (int box = 0; box < boxes; ++box) {
      const int column = tile_.column + box * kBox;
      if (column >= out_.n) break;
      out_.finish<kBoxValues>(GatedFragment{{*this, box, column}, sums, boxes});
    }
  }

  // The first box is taken before the loop, so that the others can pass through its registers.
  __device__ __forceinline__ void finish_plain(const Sums& sums) {
    constexpr int kBoxes = kBoxesDown * kBoxesAcross;
    Values z;
    const auto keep = [&](int i, float x) { z[i] = x; };
    take<0, 1>(sums, 0, keep);
#pragma unroll 1
    for (int box = 0;;) {
      const int column = tile_.column + box % kBoxesAcross * kBox;
      if (column < columns()) out_.finish<kBoxValues>(PlainFragment{{*this, box, column}, z});
      if (++box == kBoxes || (box % kBoxesAcross == 0 && (tile_.row += kBox) >= rows())) return;
      if constexpr (kBoxes > 1) take<1, kBoxes>(sums, box, keep);
    }
  }

  // What `Epilogue::finish` comes to with no activation and nothing to save. Its tests of those
  // options each wait for a load and a branch, which is most of a box's time.
  __device__ __forceinline__ void finish_linear(const Sums& sums) {
    constexpr int kBoxes = kBoxesDown * kBoxesAcross;
    const int rows = this->rows(), columns = this->columns();
    const bool rescales = out_.rescales();
    const int kept = kept_rows();
#pragma unroll
    for (int box = 0; box < kBoxes; ++box) {
      const int column = tile_.column + box % kBoxesAcross * kBox;
      if (box > 0 && box % kBoxesAcross == 0 && (tile_.row += kBox) >= rows) return;
      if (box % kBoxesAcross > 0 && column >= columns) continue;
      Values z;
      take<0, kBoxes>(sums, box, [&](int i, float x) { z[i] = x; });
      if (rescales) rescale(z, kept);
      store(z, maps().y, out_.y, column);
      if (!kIsHalf) __syncwarp();  // or the compiler keeps the biases for the next row, and spills
    }
  }

  __device__ __forceinline__ bool is_shorter_part() const {
    if constexpr (kMayBeGated)
      return false;
    else
      return shift_ >= maps_.longer_columns;
  }
  __device__ __forceinline__ const EpilogueMaps& maps() const {
    if constexpr (kMayBeGated)
      return maps_;
    else
      return maps_.of[is_shorter_part()];
  }
  __device__ __forceinline__ int rows() const { return int(out_.m) - is_shorter_part(); }
  __device__ __forceinline__ int columns() const { return out_.n; }
  __device__ __forceinline__ bool has_bias() const { return out_.bias[0].data; }

  // Calls `f(i, sum + bias)` over a box in [kFirst, kLast). Registers need constant indices.
  template <int kFirst, int kLast, class F>
  __device__ __forceinline__ void take(const Sums& sums, int box, F f) const {
    if constexpr (kLast - kFirst > 1) {
      constexpr int kMiddle = (kFirst + kLast) / 2;
      box < kMiddle ? take<kFirst, kMiddle>(sums, box, f) : take<kMiddle, kLast>(sums, box, f);
    } else {
      constexpr int kDown = kFirst / kBoxesAcross, kStart = kFirst % kBoxesAcross * kBoxValues;
#pragma unroll
      for (int i = 0; i < kBoxValues; ++i) {
        const float2 bias = biases_[kStart + i / 4 * 4 + threadIdx.x % 4];
        f(i, kStart + i < kColumns / 2 ? sums[kDown][kStart + i] + (i % 2 ? bias.y : bias.x) : 0);
      }
    }
  }

  // All of this warp's goes to the L2 cache, and any first box to the staging.
  __device__ __forceinline__ void request_residual() const {
    constexpr int kAcross = (kColumns + kLineElements<T> - 1) / kLineElements<T>;
    const int lane = threadIdx.x % kWarp;
    if (lane < kBoxesDown * kAcross && !(kIsHalf && kMayBeGated && out_.float_result)) {
      tma_prefetch(maps().residual, {shift_ + tile_.column + lane % kAcross * kLineElements<T>,
                                     tile_.row + lane / kAcross * kBox, tile_.entry});
    }
    if constexpr (kIsHalf && !kMayBeGated) stage_residual(tile_.row, tile_.column);
  }

  __device__ __forceinline__ void stage_residual(int row, int column) const {
    Staging::release();
    if (row >= rows() || threadIdx.x % kWarp != 0) return;
    residual_landed_->arrive_and_expect_tx(sizeof(Staging));
    tma_load(maps().residual, *residual_landed_, &staging_[kStagings],
             {shift_ + column, row, tile_.entry});
  }

  __device__ __forceinline__ void add_residual(Values& values, int box, int column) {
    if constexpr (kIsHalf && !kMayBeGated) {
      add_staged_residual(values, box, column);
    } else {
      kIsHalf && !out_.float_result ? load_residual<T>(values, column)
                                    : load_residual<float>(values, column);
    }
  }

  template <class U>
  __device__ __forceinline__ void load_residual(Values& values, int column) const {
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      Pair<U> loaded[8] = {};  // apart from the sums, so that a row's loads are in flight together
      for_each_pair<U>(out_.residuals[0], column, h,
                       [&](int j, const Pair<U>& pair) { loaded[j] = pair; });
#pragma unroll
      for (int j = 0; j < 8; ++j) {
        const float2 pair = loaded[j].floats();
        values[4 * j + 2 * h] += pair.x, values[4 * j + 2 * h + 1] += pair.y;
      }
    }
  }

  __device__ __forceinline__ void add_staged_residual(Values& values, int box, int column) {
    residual_landed_->wait(residual_phase_);
    residual_phase_ ^= 1;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      staging_[kStagings].template combine_sixteen<T>(i, values + 8 * i, std::plus{});
    }
    const bool ends_row = (box + 1) % kBoxesAcross == 0 || column + kBox >= columns();
    if (ends_row && box / kBoxesAcross == kBoxesDown - 1) return;
    stage_residual(tile_.row + (ends_row ? kBox : 0), ends_row ? tile_.column : column + kBox);
  }

  // The lengths count every part of every row.
  __device__ __forceinline__ int kept_rows() const {
    if (!out_.lengths) return rows();
    const unsigned length = max(out_.lengths[tile_.entry], 0), parts = maps_.parts;
    return parts == 1 ? length : length / parts + (int(length % parts) * columns() > shift_);
  }

  __device__ __forceinline__ void rescale(Values& values, int kept) const {
    const int left = kept - tile_.row - threadIdx.x % kWarp / 4;
#pragma unroll
    for (int i = 0; i < kBoxValues; ++i) {
      values[i] = i / 2 % 2 * 8 < left ? values[i] * out_.scale : 0;
    }
  }

  __device__ __forceinline__ void store(const Values& values, const CUtensorMap& map,
                                        const Matrix& matrix, int column) {
    if constexpr (kIsHalf) {
      if (!kMayBeGated || !out_.float_result) return store_halves(values, map, column);
    }
    store_floats(values, matrix, column);
  }

  __device__ __forceinline__ void store_floats(const Values& values, const Matrix& matrix,
                                               int column) const {
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      for_each_pair<float>(matrix, column, h, [&](int j, Pair<float>& to) {
        to = Pair<float>::of(values[4 * j + 2 * h], values[4 * j + 2 * h + 1]);
      });
    }
  }

  // Calls `f(j, pair)` with the places of this thread's row h in a matrix of U. Four lanes fill
  // a sector of floats, so those need no staging.
  template <class U, class F>
  __device__ __forceinline__ void for_each_pair(const Matrix& matrix, int column, int h,
                                                F f) const {
    const int lane = threadIdx.x % kWarp, row = tile_.row + lane / 4 + 8 * h;
    Pair<U>* const pairs =
        reinterpret_cast<Pair<U>*>(matrix.at<U>(tile_.entry, row, shift_ + column)) + lane % 4;
#pragma unroll
    for (int j = 0; j < 8; ++j) {
      if (row < rows() && 8 * j < columns() - column) f(j, pairs[4 * j]);
    }
  }

  __device__ __forceinline__ void store_halves(const Values& values, const CUtensorMap& map,
                                               int column) {
    staging_[stores_++ % kStagings].template send<kStagings>(
        map, {shift_ + column, tile_.row, tile_.entry},
        [&](int i) { return Element<T>::pack(values[2 * i], values[2 * i + 1]); });
  }

  const Epilogue& out_;
  const Maps& maps_;
  Staging* const staging_;
  float2* const biases_;  // zeros if there is no bias
  const int consumer_;
  LoadBarrier* const residual_landed_;
  Position tile_;  // this warp's rows of it
  int shift_;      // to its part of each row
  BiasPair<T> bias_;
  unsigned stores_ = 0, residual_phase_ = 0;
};

}  // namespace jaxkern::sm90
