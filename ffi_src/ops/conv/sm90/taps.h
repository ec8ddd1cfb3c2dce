// Which taps can share one load of the signal.
//
// With a stride, x is seen as lines of `period` steps, and with upsampling y is. A step's place in
// its line is its phase. Taps that are `period` apart form a class: they join the same phase of x
// to the same phase of y, at lines that are `dilation` apart. So a class is a convolution of its
// own, with neither a stride nor upsampling, and no product is spent on zeros. It is cut into
// groups that span a bounded halo.
#pragma once

#include <algorithm>

#include "ops/conv/conv.h"

namespace jaxkern::sm90 {

struct TapGroup {
  int first, count;  // its first tap, and how many it has, which may be none
  int phase, line;   // of x, that the first joins to line 0 of y
};

struct Taps {
  int count, period, dilation, before;
  int x_phases, y_phases;  // each of the latter has its own classes
  int groups_per_class, group_size;
  int groups;  // for each phase of y
  bool flipped;

  Taps() = default;
  Taps(const Window& w, int most_halo)
      : count(w.taps),
        period(w.stride * w.upsampling),
        dilation(w.dilation),
        before(w.before),
        x_phases(w.stride),
        y_phases(w.upsampling),
        groups_per_class(ceil_div(ceil_div(count, period), 1 + most_halo / dilation)),
        group_size(ceil_div(ceil_div(count, period), groups_per_class)),
        groups(std::min(w.stride, w.taps) * groups_per_class),
        flipped(w.flipped) {}

  // The lines that a group reads beyond those of its first tap.
  JAXKERN_INLINE int halo() const { return (group_size - 1) * dilation; }

  // The phases of y are taken in the order of their first taps. This is the one at that `turn`.
  JAXKERN_INLINE int y_phase(int turn) const {
    return y_phases == 1 ? 0 : modulo(before - turn * dilation);
  }

  // Those that reach that phase.
  JAXKERN_INLINE int count_at(int turn) const {
    return y_phases == 1 ? count : std::max(count - turn + period - 1, 0) / period;
  }

  JAXKERN_INLINE TapGroup group(int turn, int index) const {
    if (period == 1) {
      const int first = index * group_size;
      return {first, std::min(count - first, group_size), 0, first * dilation - before};
    }
    const int first =
        turn + index / groups_per_class + index % groups_per_class * group_size * period;
    const int step = y_phase(turn) + first * dilation - before, phase = modulo(step);
    const int remaining = std::max(count - first + period - 1, 0) / period;
    return {first, std::min(remaining, group_size), phase, (step - phase) / period};
  }

  // Where the weights hold a group's tap number `index`. Past the last, that is outside them.
  JAXKERN_INLINE int stored(const TapGroup& group, int index) const {
    const int tap = group.first + index * period;
    return flipped ? count - 1 - tap : tap;
  }

 private:
  JAXKERN_INLINE int modulo(int step) const {
    const int remainder = step % period;
    return remainder < 0 ? remainder + period : remainder;
  }
};

}  // namespace jaxkern::sm90
