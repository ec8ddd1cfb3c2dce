// Division by a number that is fixed at launch, as a multiplication and a shift.
#pragma once

#include <bit>
#include <type_traits>

#include "jaxkern/error.h"
#include "jaxkern/portable.h"

namespace jaxkern {

// U is uint32_t or uint64_t. Dividends and the divisor must leave its top bit clear.
template <class U>
class Divisor {
 public:
  struct Result {
    U quotient, remainder;
  };

  Divisor() = default;

  explicit Divisor(int64_t divisor) : divisor_(divisor), shift_(std::bit_width(U(divisor_ - 1))) {
    require(divisor > 0 && uint64_t(divisor) >> (kBits - 1) == 0, "too large: ", divisor);
    // 2^(kBits + shift) / divisor, rounded up, is one bit too long. `divide` adds that bit back.
    multiplier_ = (((Wide{1} << shift_) - divisor_) << kBits) / divisor_ + 1;
  }

  JAXKERN_INLINE U value() const { return divisor_; }

  JAXKERN_INLINE Result divide(U n) const {
#ifdef __CUDA_ARCH__
    const U high = kBits == 32 ? __umulhi(n, multiplier_) : __umul64hi(n, multiplier_);
#else
    const U high = Wide{n} * multiplier_ >> kBits;
#endif
    const U quotient = (high + n) >> shift_;
    return {quotient, n - quotient * divisor_};
  }

 private:
  static constexpr int kBits = 8 * sizeof(U);
  using Wide = std::conditional_t<kBits == 32, uint64_t, unsigned __int128>;

  U divisor_, multiplier_;
  int shift_;
};

}  // namespace jaxkern
