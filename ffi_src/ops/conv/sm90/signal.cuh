// Loads one phase of a signal that is seen as lines of several steps.
#pragma once

#include "sm90/tma.cuh"

namespace jaxkern::sm90 {

// What TMA should take a signal or weights of type T to be.
template <class T>
using Loaded = std::conditional_t<std::is_same_v<T, float>, RoundedToTf32, T>;

// TMA's zeros outside a clip are the padding. If the last line is short, the first phases have one
// more step than the others, and so need a map of their own.
class SignalMap {
 public:
  // A copy takes `box_lines` lines of each of `clips`, interleaved.
  template <class T>
  static SignalMap make(const Matrix& signal, int64_t batch, int64_t steps, int64_t period,
                        int box_lines, int clips = 1) {
    SignalMap map;
    const int64_t lines = ceil_div(steps, period);
    map.channels_ = signal.pitch;
    map.longer_phases_ = steps - (lines - 1) * period;
    const Matrix folded{signal.data, std::min(period, steps) * signal.pitch, signal.batch_stride};
    const auto part = [&](int64_t count, int64_t columns) {
      return make_tensor_map<T>(folded, batch, count, columns, box_lines, clips);
    };
    map.longer_ = part(lines, map.longer_phases_ * signal.pitch);
    const bool is_even = lines == 1 || map.longer_phases_ == period;
    map.shorter_ = is_even ? map.longer_ : part(lines - 1, folded.pitch);
    map.is_interleaved_ = clips > 1;
    return map;
  }

  // For a map of one clip. `from.column` is a channel.
  __device__ __forceinline__ void load(LoadBarrier& landed, void* to, int phase,
                                       Corner from) const {
    from.column += phase * channels_;
    tma_load(phase < longer_phases_ ? longer_ : shorter_, landed, to, from);
  }

  // The same for any map.
  __device__ __forceinline__ void load_clips(LoadBarrier& landed, void* to, int phase,
                                             Corner from) const {
    load(landed, to, phase, is_interleaved_ ? Corner{from.column, from.entry, from.line} : from);
  }

  __device__ __forceinline__ void prefetch_map() const { cute::prefetch_tma_descriptor(&longer_); }

 private:
  CUtensorMap longer_, shorter_;
  int channels_, longer_phases_;
  bool is_interleaved_;
};

}  // namespace jaxkern::sm90
