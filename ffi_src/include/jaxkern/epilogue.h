// What becomes of a kernel's float32 sums: the bias, the saved pre-activation, the activation, the
// gate and the residuals. Every kernel that sums runs `Epilogue::finish`, and says only where its
// values lie.
#pragma once

#include <type_traits>

#include "jaxkern/matrix.h"
#include "jaxkern/nonlinearity.h"
#include "jaxkern/vector.h"

namespace jaxkern {

// For each side, z = sums + bias. Then y is the nonlinearity of those, plus the residuals, all
// times the scale. Below, T is the dtype of the kernel's operands.
struct Epilogue {
  static constexpr int kMostResiduals = 3;  // a block's own, and two more to take a mean with

  int64_t batch, m, n;  // the shape of y, and of each z
  Nonlinearity nonlinearity;
  bool float_result, float_bias;  // whether y and z, or the biases, are float32 rather than T
  Matrix y, bias[2], z[2];        // null if there is no bias, or for a result that is not wanted
  int residual_count;
  Matrix residuals[kMostResiduals];  // like y, and null after that count
  float scale = 1;
  const int32_t* lengths;  // null, or the rows of each entry after which y is zeros
  // Zero, or a multiple of 4: the columns after which the bias repeats, as a folded layer's does.
  int bias_period = 0;

  JAXKERN_INLINE bool gated() const { return nonlinearity.gated; }
  JAXKERN_INLINE int sides() const { return nonlinearity.sides(); }

  JAXKERN_INLINE int64_t length_of(int64_t entry) const {
    return lengths ? clamp(lengths[entry], 0, m) : m;
  }
  JAXKERN_INLINE bool rescales() const { return scale != 1 || lengths; }

  // Whether `finish` does no more than combine and store y.
  JAXKERN_INLINE bool is_linear() const {
    return !nonlinearity.activation && !gated() && y.data && !z[0].data;
  }

  // Finishes a thread's kCount elements of y. `Fragment` has:
  //
  //   for_each(side, f)    calls f(i, z) for each element of that side
  //   kHasGate             if it may, with `for_each_value(f)`, the same for side 0 of a gated unit
  //   save(side, values)   writes z
  //   combine(values)      adds the residuals, and applies the scale and the lengths
  //   store(values)        writes y
  JAXKERN_CALLS_ANY
  template <int kCount, class Fragment>
  JAXKERN_INLINE void finish(Fragment&& fragment) const {
    float values[kCount];
    // The side that is activated comes last. The other is taken here only to be saved.
    JAXKERN_NO_UNROLL
    for (int side = z[0].data ? 0 : gated(); side <= gated(); ++side) {
      fragment.for_each(side, [&](int i, float x) { values[i] = x; });
      if (z[0].data) fragment.save(side, values);
    }
    if (!y.data) return;
    const bool adjusts = std::decay_t<Fragment>::kHasGate && nonlinearity.adjusts();
    if (adjusts) {
      JAXKERN_UNROLL
      for (float& x : values) x = nonlinearity.gate(x);
    }
    dispatch_activation(nonlinearity.activation, [&](auto f) {
      JAXKERN_UNROLL
      for (float& x : values) x = f(x).value;
    });
    if constexpr (std::decay_t<Fragment>::kHasGate) {
      if (adjusts) {
        fragment.for_each_value([&](int i, float x) { values[i] *= nonlinearity.value(x).value; });
      } else if (gated()) {
        fragment.for_each_value([&](int i, float x) { values[i] *= x; });
      }
    }
    fragment.combine(values);
    fragment.store(values);
  }
};

// The fragment of four adjacent columns, which go straight from registers to memory. Those past the
// end of the row are dropped. Without kCombinesAll it saves registers, by taking at most one
// residual, and no scale, lengths or bias period.
template <class T, bool kCombinesAll = false>
class FourColumns {
 public:
  using Floats = Vector<float, 4>;
  static constexpr bool kHasGate = true;

  // `gate` is the sums of side 1, if there is one.
  JAXKERN_INLINE static void finish(const Epilogue& epilogue, int64_t entry, int64_t row,
                                    int64_t column, Floats sums, Floats gate) {
    FourColumns fragment{epilogue, entry, row, column};
    fragment.z_[0] = fragment.biased(0, sums);
    fragment.z_[1] = epilogue.gated() ? fragment.biased(1, gate) : gate;
    epilogue.finish<4>(fragment);
  }

  template <class F>
  JAXKERN_INLINE void for_each(int side, F f) const {
    JAXKERN_UNROLL
    for (int i = 0; i < 4; ++i) f(i, side ? z_[1][i] : z_[0][i]);
  }

  template <class F>
  JAXKERN_INLINE void for_each_value(F f) const {
    for_each(0, f);
  }

  JAXKERN_INLINE void save(int side, const float (&values)[4]) const {
    write(epilogue_.z[side], values);
  }

  JAXKERN_INLINE void combine(float (&values)[4]) const {
    JAXKERN_UNROLL
    for (int r = 0; r < (kCombinesAll ? Epilogue::kMostResiduals : 1); ++r) {
      add(values, epilogue_.residuals[r], row_, column_, epilogue_.float_result);
    }
    if (!kCombinesAll || !epilogue_.rescales()) return;
    const bool is_kept = row_ < epilogue_.length_of(entry_);
    JAXKERN_UNROLL
    for (float& x : values) x = is_kept ? x * epilogue_.scale : 0;
  }

  JAXKERN_INLINE void store(const float (&values)[4]) const { write(epilogue_.y, values); }

 private:
  JAXKERN_INLINE FourColumns(const Epilogue& epilogue, int64_t entry, int64_t row, int64_t column)
      : epilogue_(epilogue),
        entry_(entry),
        row_(row),
        column_(column),
        count_(clamp(epilogue.n - column, 0, 4)) {}

  JAXKERN_INLINE Floats biased(int side, Floats sums) const {
    const int period = kCombinesAll ? epilogue_.bias_period : 0;
    add(sums.element, epilogue_.bias[side], 0, period ? column_ % period : column_,
        epilogue_.float_bias);
    return sums;
  }

  JAXKERN_INLINE void add(float (&values)[4], const Matrix& matrix, int64_t row, int64_t column,
                          bool is_float) const {
    if (!matrix.data) return;
    const auto add_from = [&](const auto* from) {
      JAXKERN_UNROLL
      for (int i = 0; i < 4; ++i) {
        if (i < count_) values[i] += float(from[i]);
      }
    };
    is_float ? add_from(matrix.at<float>(entry_, row, column))
             : add_from(matrix.at<T>(entry_, row, column));
  }

  JAXKERN_INLINE void write(const Matrix& matrix, const float (&values)[4]) const {
    epilogue_.float_result ? write_as<float>(matrix, values) : write_as<T>(matrix, values);
  }

  template <class U>
  JAXKERN_INLINE void write_as(const Matrix& matrix, const float (&values)[4]) const {
    U* const to = matrix.at<U>(entry_, row_, column_);
    const Vector<U, 4> four{U(values[0]), U(values[1]), U(values[2]), U(values[3])};
    if (count_ == 4 && reinterpret_cast<uintptr_t>(to) % sizeof(four) == 0) return four.store(to);
    JAXKERN_UNROLL
    for (int i = 0; i < 4; ++i) {
      if (i < count_) to[i] = four[i];
    }
  }

  const Epilogue& epilogue_;
  const int64_t entry_, row_, column_;
  const int count_;
  Floats z_[2];
};

}  // namespace jaxkern
