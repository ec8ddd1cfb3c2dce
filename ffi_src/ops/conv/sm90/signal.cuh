// Loads one phase of a signal that is seen as lines of several steps.
#pragma once

#include "sm90/tma.cuh"

namespace jaxkern::sm90 {

// TMA's zeros outside a clip are the padding. If the last line is short, the first phases have one
// more step than the others, and so need a map of their own.
class SignalMap {
 public:
  template <class T>
  static SignalMap make(const Matrix& signal, int64_t batch, int64_t steps, int64_t period,
                        int box_lines) {
    SignalMap map;
    const int64_t lines = ceil_div(steps, period);
    map.channels_ = signal.pitch;
    map.longer_phases_ = steps - (lines - 1) * period;
    const Matrix folded{signal.data, std::min(period, steps) * signal.pitch, signal.batch_stride};
    map.longer_ =
        make_tensor_map<T>(folded, batch, lines, map.longer_phases_ * signal.pitch, box_lines);
    map.shorter_ = lines == 1 || map.longer_phases_ == period
                       ? map.longer_
                       : make_tensor_map<T>(folded, batch, lines - 1, folded.pitch, box_lines);
    return map;
  }

  // `from.column` is a channel.
  __device__ __forceinline__ void load(LoadBarrier& landed, void* to, int phase,
                                       Corner from) const {
    from.column += phase * channels_;
    tma_load(phase < longer_phases_ ? longer_ : shorter_, landed, to, from);
  }

  __device__ __forceinline__ void prefetch_map() const { cute::prefetch_tma_descriptor(&longer_); }

 private:
  CUtensorMap longer_, shorter_;
  int channels_, longer_phases_;
};

}  // namespace jaxkern::sm90
