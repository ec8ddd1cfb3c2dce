// The Snake launchers' arguments.
#pragma once

#include <span>

#include "jaxkern/divisor.h"
#include "jaxkern/dtype.h"
#include "jaxkern/pass.h"
#include "jaxkern/platform.h"

namespace jaxkern {

// One row's sums towards the cotangents of alpha and beta, or a part of them.
template <class V>
struct ParameterSums {
  V alpha, beta;
};

// Signals are [outer, time, inner], and `rows` is x's; parameters have one float per row, [outer,
// inner]. A null tangent is zero, and a null cotangent is not wanted.
struct SnakeArgs {
  Pass pass;
  DType dtype;
  Rows rows;
  bool log_scale;
  bool may_use_tf32;  // in the second filter, where the result is to be a bfloat16 operand of a
                      // product
  const void* x;
  const float *alpha, *beta;
  const int32_t*
      lengths;  // null, or one for each row, alike along `inner`. Later results are zero.
  const void* derivative;  // the tangent of x, or the cotangent of y
  const float *alpha_tangent, *beta_tangent;
  // If `repeats`, those four hold only the first rows' values, which come again with this period.
  bool repeats;
  Divisor<uint32_t> period;
  void* out;           // y, its tangent, or the cotangent of x
  const void* addend;  // null, or like x: another of x's cotangents, which `out` includes
  float *alpha_cotangent, *beta_cotangent;
  // Workspace for the parameter cotangents: `slots` partial sums for each row, one for each chunk.
  ParameterSums<float>* partial_sums;
  int64_t slots;

  // Launchers cut rows into chunks of at least this size, so that the partial sums stay small.
  static constexpr int64_t kLeastChunkBytes = 256;

  void require_slots(int64_t chunks) const {
    require(!partial_sums || chunks <= slots, "the workspace has ", slots,
            " slots for each row, and needs ", chunks);
  }

  JAXKERN_INLINE int64_t length_of(int64_t row) const {
    return lengths ? clamp(lengths[row], 0, rows.length) : rows.length;
  }
};

// Couples sample m of a slow signal with sample n of a fast one through tap n + centre - ratio * m.
struct Resampler {
  static constexpr int kMaxRatio = 8, kMaxTaps = 64;

  int ratio, taps, centre;
  float tap[kMaxTaps];
};

struct SnakeFilters {
  Resampler up;  // with the gain of its ratio
  Resampler down;

  bool can_stream() const {
    const int ratio = up.ratio, taps = 6 * ratio;
    return (ratio == 2 || ratio == 4) && down.ratio == ratio && up.taps == taps &&
           down.taps == taps;
  }

  template <class I>
  JAXKERN_INLINE I output_length(I length) const {
    return ceil_div(length * up.ratio, down.ratio);
  }
};

void snake(Executor, const SnakeArgs&);
void general_anti_alias_snake(Executor, const SnakeArgs&, const SnakeFilters&);

// For filters that `can_stream`. The members of one call may share a launch.
void anti_alias_snakes(Executor, std::span<const SnakeArgs>, const SnakeFilters&);

}  // namespace jaxkern
