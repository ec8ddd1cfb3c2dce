// An index space laid over N arrays, which may broadcast or interleave.
#pragma once

#include <array>
#include <span>

#include "jaxkern/divisor.h"

namespace jaxkern {

template <int N>
class Walk {
 public:
  static constexpr int kMaxAxes = 8;  // after merging; jaxkern/_core/broadcasting.py knows this too
  using Offsets = std::array<int64_t, N>;

  struct Axis {
    Divisor<uint64_t> size;
    Offsets stride;
  };

  // Axes are added innermost first. One that continues the last in every array merges with it.
  void add_axis(int64_t size, const Offsets& stride) {
    count_ *= size;
    if (size <= 1) return;
    bool continues = rank_ > 0;
    for (int k = 0; continues && k < N; ++k) {
      continues = stride[k] == axes_[rank_ - 1].stride[k] * this->size(rank_ - 1);
    }
    if (continues) {
      axes_[rank_ - 1].size = Divisor<uint64_t>(size * this->size(rank_ - 1));
    } else {
      require(rank_ < kMaxAxes, "broadcasting alternates between more than ", kMaxAxes, " axes");
      axes_[rank_++] = {Divisor<uint64_t>(size), stride};
    }
  }

  JAXKERN_INLINE int64_t count() const { return count_; }
  JAXKERN_INLINE int rank() const { return rank_; }
  JAXKERN_INLINE int64_t size(int axis) const {
    return axis < rank_ ? axes_[axis].size.value() : 1;
  }
  JAXKERN_INLINE const Offsets& stride(int axis) const { return axes_[axis].stride; }

  // The walk that visits every `factor`th point of the innermost axis, and drops what is left over.
  Walk coarsened(int64_t factor) const {
    Walk walk;
    Offsets step = stride(0);
    for (int64_t& s : step) s *= factor;
    walk.add_axis(size(0) / factor, step);
    for (int axis = 1; axis < rank_; ++axis) walk.add_axis(size(axis), stride(axis));
    if (count_ == 0) walk.count_ = 0;
    return walk;
  }

  // Where point `index` lies in each array.
  JAXKERN_INLINE Offsets operator[](uint64_t index) const {
    Offsets offsets{};
    const auto advance = [&](int axis, int64_t steps) {
      JAXKERN_UNROLL
      for (int k = 0; k < N; ++k) offsets[k] += steps * axes_[axis].stride[k];
    };
    int axis = 0;
    JAXKERN_NO_UNROLL
    for (; axis < rank_ - 1; ++axis) {
      const auto [rest, position] = axes_[axis].size.divide(index);
      advance(axis, position);
      index = rest;
    }
    advance(axis, index);
    return offsets;
  }

 private:
  int rank_ = 0;
  int64_t count_ = 1;
  Axis axes_[kMaxAxes] = {};
};

}  // namespace jaxkern
