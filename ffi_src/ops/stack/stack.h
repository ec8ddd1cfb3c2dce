// Stacking, and its transpose: between `count` parts of [outer, inner] and one [outer, count,
// inner].
#pragma once

#include <limits>
#include <vector>

#include "jaxkern/dtype.h"
#include "jaxkern/platform.h"

namespace jaxkern {

struct StackPart {
  void* data;  // null: stacks as zeros, and is not wanted when unstacking
  DType dtype;
};

struct StackArgs {
  Rows rows;  // of the stack: `length` counts the parts
  DType dtype;
  void* stack;
  const void* addend;  // if not null, added while stacking; it may be `stack` itself
  std::vector<StackPart> parts;

  bool moves_bits_only() const {
    for (const StackPart& part : parts) {
      if (part.dtype != dtype) return false;
    }
    return !addend;
  }
};

template <class T>
inline constexpr bool kIsHalf = std::is_same_v<T, Float16> || std::is_same_v<T, BFloat16>;

// What a stack of T converts its parts to, and adds them in, before it rounds to T.
template <class T>
using Widened = std::conditional_t<kIsHalf<T>, float, T>;

// As XLA converts: floats saturate to integers, and NaN becomes 0.
template <class To, class From>
JAXKERN_INLINE To convert(From from) {
  if constexpr (kIsHalf<From> || kIsHalf<To>) {
    return To(convert<Widened<To>>(Widened<From>(from)));
  } else if constexpr (std::is_floating_point_v<From> && std::is_integral_v<To> &&
                       !std::is_same_v<To, bool>) {
    using Limits = std::numeric_limits<To>;
    if (from >= From(Limits::max())) return Limits::max();
    if (from <= From(Limits::min())) return Limits::min();
    return from == from ? To(from) : 0;
  } else {
    return To(from);
  }
}

// Integers wrap around, and booleans are or-ed.
template <class T>
JAXKERN_INLINE T accumulate(T addend, Widened<T> part) {
  if constexpr (std::is_integral_v<T>) {
    return T(uint64_t(addend) + uint64_t(part));
  } else {
    return T(Widened<T>(addend) + part);
  }
}

// Only floats have cotangents, so only they are converted when unstacking.
template <class T>
inline constexpr bool kUnstacks = !std::is_integral_v<T>;

void stack(Executor, const StackArgs&);
void unstack(Executor, const StackArgs&);

}  // namespace jaxkern
