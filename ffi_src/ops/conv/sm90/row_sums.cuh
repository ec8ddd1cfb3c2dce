// A linear epilogue that needs no shared memory, for weights whose columns are shuffled as
// `PackedWeights` says. A lane moves 16 bytes of a row at a time. The sums start from the bias and
// the residuals, but for the last loads of those, which the products hide.
#pragma once

#include "jaxkern/epilogue.h"
#include "sm90/pair.cuh"

namespace jaxkern::sm90 {

template <class T, int kColumns>
class RowSums {
 public:
  float sums[kColumns / 2];

  // For this warp's 16 rows, from that one on. `bias` has kColumns floats.
  __device__ __forceinline__ RowSums(const Epilogue& out, const float* bias, int entry, int row)
      : out_(out), entry_(entry), row_(row + threadIdx.x % kWarp / 4) {
    for_each_piece([&]<int kPairs>(int h, int first, int column) {
#pragma unroll
      for (int i = 0; i < kPairs; i += 2) {
        const auto four = Vector<float, 4>::load(bias + column + 2 * i);
#pragma unroll
        for (int j = 0; j < 4; ++j) at(h, first + i + j / 2, j % 2) = four[j];
      }
    });
  }

  // Before the products.
  __device__ __forceinline__ void add_residuals() {
#pragma unroll 1
    for (int r = 0; r < out_.residual_count; ++r) {
      if (r > 0) add_loaded(kTurns - 1);
#pragma unroll
      for (int turn = 0; turn < kTurns; ++turn) {
        load(out_.residuals[r], turn);
        if (turn < kTurns - 1) add_loaded(turn);
      }
    }
  }

  __device__ __forceinline__ void store() {
    if (out_.residual_count) add_loaded(kTurns - 1);
    if (out_.scale != 1) {
#pragma unroll
      for (float& sum : sums) sum *= out_.scale;
    }
    const int length = out_.length_of(entry_);
    T* const start = out_.y.at<T>(entry_, row_, 0);
    for_each_piece([&]<int kPairs>(int h, int first, int column) {
      Piece<kPairs> piece;
#pragma unroll
      for (int i = 0; i < kPairs; ++i)
        piece[i] = Pair<T>::of(at(h, first + i, 0), at(h, first + i, 1));
      if (row_ + 8 * h >= length) piece = {};
      // A plain store is sometimes split into words.
      if (has(h, column)) __stwb(bits_at<kPairs>(start, h, column), bit_cast<Bits<kPairs>>(piece));
    });
  }

 private:
  static constexpr int kRowPairs = kColumns / 8;  // a lane has this many in each of its two rows
  // A residual is loaded in turns, each of which takes the registers that the sums leave.
  static constexpr int kRowBytes = kColumns * sizeof(T);
  static constexpr int kTurns = kColumns <= 48 || kRowBytes <= 128 ? 1 : kRowBytes <= 256 ? 2 : 4;
  static constexpr int kTurnPairs = 2 * kRowPairs / kTurns;

  template <int kPairs>
  using Piece = Vector<Pair<T>, kPairs>;
  template <int kPairs>
  using Bits = std::conditional_t<sizeof(Piece<kPairs>) == 16, uint4, uint2>;

  // Calls `f<pairs>(h, first, column)` for each run of adjacent columns that this lane has in row
  // h. It starts at that column, which is the lane's pair number `first`.
  template <int kFirst = 0, class F>
  __device__ __forceinline__ static void for_each_piece(F f) {
    constexpr int kPairs = std::min(Vector<Pair<T>>::kSize, kRowPairs - kFirst);
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      f.template operator()<kPairs>(h, kFirst, 8 * kFirst + threadIdx.x % 4 * 2 * kPairs);
    }
    if constexpr (kFirst + kPairs < kRowPairs) for_each_piece<kFirst + kPairs>(f);
  }

  __device__ __forceinline__ float& at(int h, int pair, int i) {
    return sums[4 * pair + 2 * h + i];
  }

  __device__ __forceinline__ bool has(int h, int column) const {
    return row_ + 8 * h < int(out_.m) && column < int(out_.n);
  }

  template <int kPairs>
  __device__ __forceinline__ Bits<kPairs>* bits_at(T* start, int h, int column) const {
    return reinterpret_cast<Bits<kPairs>*>(start + 8 * h * int(out_.n) + column);
  }

  // What is outside y is not loaded, and its sums are never stored.
  __device__ __forceinline__ void load(const Matrix& residual, int turn) {
    T* const start = residual.at<T>(entry_, row_, 0);
    for_each_piece([&]<int kPairs>(int h, int first, int column) {
      const int index = h * kRowPairs + first;
      if (index / kTurnPairs != turn || !has(h, column)) return;
      const auto piece = bit_cast<Piece<kPairs>>(__ldcs(bits_at<kPairs>(start, h, column)));
#pragma unroll
      for (int i = 0; i < kPairs; ++i) loaded_[index % kTurnPairs + i] = piece[i];
    });
  }

  __device__ __forceinline__ void add_loaded(int turn) {
#pragma unroll
    for (int i = 0; i < kTurnPairs; ++i) {
      const int index = turn * kTurnPairs + i, h = index / kRowPairs;
      const float2 pair = loaded_[i].floats();
      at(h, index % kRowPairs, 0) += pair.x, at(h, index % kRowPairs, 1) += pair.y;
    }
  }

  const Epilogue& out_;
  const int entry_, row_;
  Pair<T> loaded_[kTurnPairs] = {};
};

}  // namespace jaxkern::sm90
