// Adds up overlapping frames, in a fixed order and with no atomics.
//
// A block owns a run of one clip's samples. It makes every frame that reaches them, a tile at a
// time, so the frames at the start of a run are made by the block before it too. Each tile's sums
// are added to what the earlier ones left in global memory, which is still in the cache.
#pragma once

#include "jaxkern/divisor.h"
#include "ops/spectral/tile.cuh"

namespace jaxkern::spectral {

struct Interval {
  int begin, end;

  __device__ Interval operator&(Interval other) const {
    const int first = max(begin, other.begin);
    return {first, max(min(end, other.end), first)};
  }

  __device__ bool contains(int i) const { return unsigned(i - begin) < unsigned(end - begin); }
};

// The clip, or one reflection of it in the padding. No two of its positions are the same sample.
struct Leg {
  int origin, direction;

  __device__ int sample(int position) const { return direction * (position - origin); }

  __device__ Interval positions(Interval samples) const {
    if (direction > 0) return {origin + samples.begin, origin + samples.end};
    return {origin - samples.end + 1, origin - samples.begin + 1};
  }
};

template <class T>
class Run {
 public:
  // The run of so many hops that starts where frame `t` does. `width` is the lesser of the hop and
  // n_fft.
  __device__ Run(const Framing& f, Divisor<uint32_t> width, float* sums, int length, int t,
                 int hops)
      : f_(f), width_(width), sums_(sums), length_(length) {
    owned_ = Interval{start_of(t), start_of(t + hops)} & Interval{0, f.samples};

    // Samples near the ends also get sums from the padding, and some samples get none.
    const int frames = f.frames_in(length);
    const bool reflects = reflected() > 0, has_gaps = f.hop > T::kSize || frames == 0;
    const int head = reflects ? f.padding + 1 : 0;
    const int tail = has_gaps ? 0 : min(start_of(frames - 1) + T::kSize, length - head);
    unset_ = Interval{head, tail} & owned_;
    fill_with_zeros({owned_.begin, min(unset_.begin, owned_.end)});
    fill_with_zeros({unset_.end, owned_.end});

    first_frame = owned_.begin < head ? 0 : max(t - (T::kSize - 1) / f.hop, 0);
    end_frame = reflects && owned_.end > length - head ? frames : min(t + hops, frames);
    if (owned_.begin >= min(owned_.end, length)) end_frame = 0;
  }

  int first_frame, end_frame;

  // Adds the tile, which has `count` frames from frame t on. Every thread must call it, with the
  // tiles in order, and it ends with a barrier.
  __device__ __forceinline__ void add(int t, int count) {
    const int start = start_of(t);
    const int end = min(start_of(t + count - 1) + T::kSize, length_ + reflected());
    const int span = reflected() ? max(length_ - 1, 1) : length_;  // of a leg
    int from = max(start, -reflected());
    do {
      const int index = (from < 0 ? from - span + 1 : from) / span;
      const int to = min((index + 1) * span, end);
      const Leg leg = index % 2 && length_ > 1 ? Leg{(index + 1) * span, -1} : Leg{index * span, 1};
      add_leg(start, count, leg, Interval{from, to} & leg.positions(owned_));
      __syncthreads();
      from = to;
    } while (from < end);
    unset_ = unset_ & Interval{end, f_.samples};
  }

 private:
  static constexpr int kTogether = 4;       // sums for each thread, a hop apart
  static constexpr int kTermsTogether = 4;  // of each, which is all at the usual hop

  __device__ int start_of(int frame) const { return frame * f_.hop - f_.padding; }
  __device__ int reflected() const { return f_.is_inverse ? 0 : f_.padding; }

  __device__ void fill_with_zeros(Interval samples) const {
#pragma unroll 1
    for (int i = samples.begin + threadIdx.x; i < samples.end; i += T::kThreads) sums_[i] = 0;
  }

  // Position `start + row * hop + offset` has a term from frame `row`, and from those before it.
  __device__ __forceinline__ void add_leg(int start, int count, Leg leg, Interval positions) const {
    const int hop = f_.hop, first_row = (positions.begin - start) / hop;
    const int rows = (positions.end - 1 - start) / hop + 1 - first_row;
    const int items =
        positions.begin < positions.end ? ceil_div(rows, kTogether) * width_.value() : 0;
#pragma unroll 1
    for (int item = threadIdx.x; item < items; item += T::kThreads) {
      const auto [group, offset] = width_.divide(item);
      const int row = first_row + group * kTogether, position = start + row * hop + offset;
      const int sample = leg.sample(position), step = leg.direction * hop;
      float earlier[kTogether], sums[kTogether] = {};
#pragma unroll
      for (int i = 0; i < kTogether; ++i) {
        const bool has_sum =
            positions.contains(position + i * hop) && !unset_.contains(sample + i * step);
        earlier[i] = has_sum ? sums_[sample + i * step] : 0;
      }

      int frame = min(row, count - 1);
      int n = (row - frame) * hop + offset;
#pragma unroll 1
      while (n < T::kSize && frame > -kTogether) {
#pragma unroll
        for (int term = 0; term < kTermsTogether; ++term, --frame, n += hop) {
          const float* const terms = shared_floats() + frame * T::kPitch + n;
#pragma unroll
          for (int i = 0; i < kTogether; ++i) {
            sums[i] += n < T::kSize && unsigned(frame + i) < count ? terms[i * T::kPitch] : 0;
          }
        }
      }

#pragma unroll
      for (int i = 0; i < kTogether; ++i) {
        if (positions.contains(position + i * hop)) sums_[sample + i * step] = earlier[i] + sums[i];
      }
    }
  }

  const Framing& f_;
  const Divisor<uint32_t> width_;
  float* const sums_;
  const int length_;
  Interval owned_;
  Interval unset_;  // the owned samples that have no value yet. The others start as zeros.
};

}  // namespace jaxkern::spectral
