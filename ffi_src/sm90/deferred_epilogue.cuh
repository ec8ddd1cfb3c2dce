// A linear epilogue for 16-bit results, which keeps the tensor cores waiting only while it rounds.
//
// A consumer holds its rounded tile in registers, and stores it a box at a time while the next
// tile's products run. The registers then take that tile's residual, through the same stagings.
// See epilogue.cuh for where a thread's values lie.
#pragma once

#include "sm90/epilogue.cuh"

namespace jaxkern::sm90 {

// As `TileEpilogue`, for an `out` that `is_linear` and has at most a bias and one residual.
template <class T, int kColumns, int kStagings>
class DeferredEpilogue {
 public:
  __device__ __forceinline__ DeferredEpilogue(const Epilogue& out, const EpilogueMaps& maps,
                                              Staging* staging, Biases& biases, int consumer,
                                              LoadBarrier* residual_landed)
      : out_(out),
        maps_(maps),
        staging_(staging),
        biases_(biases.pair),
        consumer_(consumer),
        residual_landed_(*residual_landed) {}

  __device__ __forceinline__ void begin(Position tile, int box_row) {
    const int row = tile.row + box_row * kBox + warp_index() % kWarpgroupWarps * kWarpRows;
    summed_at_ = {tile.column, row, tile.entry};
    const int column = 2 * (threadIdx.x % kWarpgroup), lane = threadIdx.x % kWarp;
    if (out_.bias[0].data && column < kColumns && tile.column + column < int(out_.n)) {
      bias_.request(out_, 0, tile.entry, tile.column + column);
    }
    if (out_.residual_count && lane < kBoxes) tma_prefetch(maps_.residual, box(summed_at_, lane));
  }

  // Whether any chore is left before `finish`.
  __device__ __forceinline__ bool is_busy() const {
    return chore_ <= kBoxes + (out_.residual_count ? kRounds : 0);
  }

  // Does the next chore, or `all` that are left.
  __device__ __forceinline__ void overlap(bool all) {
#pragma unroll 1
    for (bool again = true; again && is_busy(); again = all, ++chore_) {
      do_chore<0, kBoxes + 1 + kRounds>();
    }
  }

  __device__ __forceinline__ void finish(const float (&sums)[1][kColumns / 2]) {
    if (out_.residual_count) {
      round<true, true>(sums[0]);
    } else {
      out_.bias[0].data ? round<true, false>(sums[0]) : round<false, false>(sums[0]);
    }
    held_at_ = summed_at_;
    chore_ = 0;
  }

  __device__ __forceinline__ void drain() {
#pragma unroll 1
    for (; chore_ < kBoxes; ++chore_) do_chore<0, kBoxes>();
    cute::tma_store_wait<0>();
  }

 private:
  static constexpr int kBoxes = kColumns / kBox, kBoxPairs = kBoxValues / 2;
  static constexpr int kRounds = kBoxes / kStagings;  // in which the residual comes
  static_assert(kBoxes % kStagings == 0);

  __device__ __forceinline__ static Corner box(Corner first, int index) {
    return {first.column + index * kBox, first.line, first.entry};
  }

  template <bool kHasBias, bool kHasResidual>
  __device__ __forceinline__ void round(const float (&sums)[kColumns / 2]) {
#pragma unroll
    for (int i = 0; i < kBoxes * kBoxPairs; ++i) {
      float2 y{sums[2 * i], sums[2 * i + 1]};
      const auto add = [&](float2 term) { y.x += term.x, y.y += term.y; };
      if (kHasBias) add(biases_[i / 2 * 4 + threadIdx.x % 4]);
      if (kHasResidual) add(Element<T>::unpack(held_[i]));
      held_[i] = Element<T>::pack(y.x, y.y);
      if (kHasResidual && i % 8 == 7) __syncwarp();  // or the compiler reads far ahead, and spills
    }
  }

  // The one numbered `chore_`, which is in [kFirst, kLast). Registers need constant indices.
  template <int kFirst, int kLast>
  __device__ __forceinline__ void do_chore() {
    if constexpr (kLast - kFirst > 1) {
      constexpr int kMiddle = (kFirst + kLast) / 2;
      chore_ < kMiddle ? do_chore<kFirst, kMiddle>() : do_chore<kMiddle, kLast>();
    } else if constexpr (kFirst < kBoxes) {
      staging_[kFirst % kStagings].template send<kStagings>(
          maps_.y, box(held_at_, kFirst), [&](int i) { return held_[kFirst * kBoxPairs + i]; });
    } else {
      constexpr int kRound = kFirst - kBoxes;
      if (kRound == 0 && out_.bias[0].data) bias_.publish(out_, biases_, consumer_);
      if constexpr (kRound > 0) take_residual<(kRound - 1) * kStagings>();
      if (kRound < kRounds && out_.residual_count) request_residual(kRound * kStagings);
    }
  }

  __device__ __forceinline__ void request_residual(int first_box) const {
    cute::tma_store_wait<0>();
    Staging::release();
    if (threadIdx.x % kWarp != 0) return;
    residual_landed_.arrive_and_expect_tx(kStagings * sizeof(Staging));
#pragma unroll
    for (int i = 0; i < kStagings; ++i) {
      tma_load(maps_.residual, residual_landed_, &staging_[i], box(summed_at_, first_box + i));
    }
  }

  template <int kFirstBox>
  __device__ __forceinline__ void take_residual() {
    residual_landed_.wait(residual_phase_);
    residual_phase_ ^= 1;
#pragma unroll
    for (int i = 0; i < 4 * kStagings; ++i) {
      uint32_t* const to = held_ + kFirstBox * kBoxPairs + 4 * i;
      cute::SM75_U32x4_LDSM_N::copy(staging_[i / 4].sixteen(i % 4), to[0], to[1], to[2], to[3]);
    }
  }

  const Epilogue& out_;
  const EpilogueMaps& maps_;
  Staging* const staging_;
  float2* const biases_;  // zeros if there is no bias
  const int consumer_;
  LoadBarrier& residual_landed_;
  Corner summed_at_, held_at_;  // this warp's rows of the two tiles
  BiasPair<T> bias_;
  uint32_t held_[kBoxes * kBoxPairs] = {};
  int chore_ = kBoxes;  // each box's store, the bias, then each round of the residual
  unsigned residual_phase_ = 0;
};

}  // namespace jaxkern::sm90
