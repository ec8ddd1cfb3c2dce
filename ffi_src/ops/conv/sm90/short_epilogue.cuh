// The epilogue of a tile of short clips, whose rows may lie anywhere in y.
//
// Nothing overlaps it, so all that can be done before the main loop is: the rows' places and the
// bias go into tables, and the residuals into the L2 cache. A thread then keeps to eight columns,
// and has several rows in flight.
#pragma once

#include "ops/conv/sm90/cluster_sums.cuh"

namespace jaxkern::sm90 {

// Where a row of a tile lies in y.
struct alignas(8) Place {
  int entry;  // negative if y has no such row
  unsigned step : 31, is_past_length : 1;

  __device__ __forceinline__ bool exists() const { return entry >= 0; }
};

struct ShortTables {
  Place places[kConsumers * kWarpgroup];  // of the rows of a block's share
  alignas(32) float bias[kShortTiles.back().columns];

  // For the consumers' thread number `thread`, whose row is that step of that entry. The tile has
  // `columns` from that `column` on.
  template <class T>
  __device__ __forceinline__ void fill(const Epilogue& out, const Slope& slope, int thread,
                                       bool has_row, int entry, int64_t step, int column,
                                       int columns) {
    const int at = out.bias_period ? (column + thread) % out.bias_period : column + thread;
    has_row &= entry < out.batch && step < out.m;
    if (thread < columns) bias[thread] = bias_at<T>(out, at);
    places[thread] =
        has_row ? Place{entry, unsigned(step), step >= out.length_of(entry)} : Place{-1};
    const auto prefetch = [&](const Matrix& matrix) {
#pragma unroll 1
      for (int i = 0; has_row && i < min(columns, int(out.n) - column); i += kLineElements<T>) {
        asm volatile("prefetch.global.L2 [%0];" ::"l"(matrix.at<T>(entry, step, column + i)));
      }
    };
#pragma unroll 1
    for (int r = 0; r < out.residual_count; ++r) prefetch(out.residuals[r]);
    if (slope.activation) prefetch(slope.primal);
    __syncwarp();
  }
};

// One thread's rows, kRows at a time. It is the `Fragment` of `Epilogue::finish`.
template <class T, int kRows>
class ShortEpilogue {
 public:
  static constexpr bool kHasGate = false;
  using Values = float[8 * kRows];

  // The arguments are as for `ShortTables::fill`. kIsPlain promises that `out.is_linear()`, and
  // that there is no slope.
  template <bool kIsPlain>
  __device__ __forceinline__ static void run(const Epilogue& out, const Slope& slope,
                                             const ShortTables& tables, const ClusterSums& sums,
                                             int thread, int rows, int column, int columns) {
    const int across = columns / 8, down = kConsumers * kWarpgroup / unsigned(across);
    const int first = unsigned(thread) / across, own_column = (thread - first * across) * 8;
    if (first >= down || column + own_column >= out.n) return;
    ShortEpilogue self{out, column + own_column};
    self.bias_ = Floats::load(tables.bias + own_column);
#pragma unroll 1
    for (int row = first; row < rows; row += kRows * down) {
      int own_rows[kRows];
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        self.places_[i] = row + i * down < rows ? tables.places[row + i * down] : Place{-1};
        own_rows[i] = self.places_[i].exists() ? row + i * down : -1;
      }
      if (out.residual_count) self.load(out.residuals[0], self.residual_);
      sums.add(own_rows, own_column, self.sums_);
      if constexpr (kIsPlain) {
        Values values;
        self.for_each(0, [&](int i, float x) { values[i] = x; });
        self.combine(values);
        self.store(values);
      } else {
        if (slope.activation) self.apply_slope(slope);
        out.finish<8 * kRows>(self);
      }
    }
  }

  template <class F>
  __device__ __forceinline__ void for_each(int, F f) const {
#pragma unroll
    for (int i = 0; i < 8 * kRows; ++i) f(i, sums_[i / 8][i % 8] + bias_[i % 8]);
  }

  __device__ __forceinline__ void save(int, const Values& values) const {
    write(out_.z[0], values);
  }

  __device__ __forceinline__ void combine(Values& values) {
#pragma unroll 1
    for (int r = 0; r < out_.residual_count; ++r) {
      if (r > 0) load(out_.residuals[r], residual_);
#pragma unroll
      for (int i = 0; i < 4 * kRows; ++i) {
        const float2 pair = residual_[i / 4][i % 4].floats();
        values[2 * i] += pair.x, values[2 * i + 1] += pair.y;
      }
    }
    if (!out_.rescales()) return;
#pragma unroll
    for (int i = 0; i < 8 * kRows; ++i)
      values[i] = places_[i / 8].is_past_length ? 0 : values[i] * out_.scale;
  }

  __device__ __forceinline__ void store(const Values& values) const { write(out_.y, values); }

 private:
  using Floats = Vector<float, 8>;
  using Eight = Vector<Pair<T>, 4>;

  __device__ __forceinline__ ShortEpilogue(const Epilogue& out, int column)
      : out_(out), column_(column) {}

  __device__ __forceinline__ void apply_slope(const Slope& slope) {
    Eight primal[kRows];
    load(slope.primal, primal);
    dispatch_activation(slope.activation, [&](auto f) {
#pragma unroll
      for (int i = 0; i < 4 * kRows; ++i) {
        const float2 x = primal[i / 4][i % 4].floats();
        const float2 factor = Pair<T>::of(f(x.x).slope, f(x.y).slope).floats();
        sums_[i / 4][i % 4 * 2] *= factor.x, sums_[i / 4][i % 4 * 2 + 1] *= factor.y;
      }
    });
  }

  // These take a matrix like y.
  __device__ __forceinline__ Pair<T>* at(const Matrix& matrix, int row) const {
    return reinterpret_cast<Pair<T>*>(matrix.at<T>(places_[row].entry, places_[row].step, column_));
  }

  __device__ __forceinline__ void load(const Matrix& matrix, Eight (&to)[kRows]) const {
#pragma unroll
    for (int i = 0; i < kRows; ++i)
      to[i] = places_[i].exists() ? Eight::load(at(matrix, i)) : Eight{};
  }

  __device__ __forceinline__ void write(const Matrix& matrix, const Values& values) const {
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      Eight pairs;
#pragma unroll
      for (int j = 0; j < 4; ++j)
        pairs[j] = Pair<T>::of(values[8 * i + 2 * j], values[8 * i + 2 * j + 1]);
      if (places_[i].exists()) pairs.store(at(matrix, i));
    }
  }

  const Epilogue& out_;
  const int column_;
  Floats bias_, sums_[kRows];
  Eight residual_[kRows];  // the first is loaded beside the sums
  Place places_[kRows];
};

}  // namespace jaxkern::sm90
