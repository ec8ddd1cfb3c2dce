// Division by a number that is fixed at launch, in three instructions rather than twenty.
#pragma once

#include <bit>

#include "common/error.h"
#include "common/portable.h"

namespace jaxkern {

// For dividends and divisors below 2^31.
class Divisor {
 public:
  struct Result {
    unsigned quotient, remainder;
  };

  Divisor() = default;

  explicit Divisor(int64_t divisor) : divisor_(divisor), shift_(std::bit_width(divisor_ - 1)) {
    require(divisor > 0 && divisor < int64_t{1} << 31, "too large: ", divisor, " tiles");
    // 2^(32 + shift) / divisor, rounded up, has 33 bits. `divide` adds the top one back.
    multiplier_ = (((uint64_t{1} << shift_) - divisor_) << 32) / divisor_ + 1;
  }

  JAXKERN_INLINE unsigned value() const { return divisor_; }

  __device__ __forceinline__ Result divide(unsigned n) const {
    const unsigned quotient = (__umulhi(n, multiplier_) + n) >> shift_;
    return {quotient, n - quotient * divisor_};
  }

 private:
  unsigned divisor_, shift_, multiplier_;
};

}  // namespace jaxkern
