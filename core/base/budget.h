// Refuses input that is past one of the limits in base/format_limits.h.
#pragma once

#include <cstdint>

#include "base/error.h"

namespace shardkeep {

/// Throws ErrorCode::Unsupported if `amount` is above `limit`. `what` gives the unit of the limit
/// and so names it, as in "bytes in a manifest".
inline void require_within(std::int64_t amount, std::int64_t limit, const char* what) {
  if (amount > limit) fail(ErrorCode::Unsupported, "it is past the limit of ", limit, " ", what);
}

/// A limit on a running sum. spend() fails as require_within() does, once the sum is past it.
class Budget {
 public:
  Budget(std::int64_t limit, const char* what) : limit_(limit), what_(what) {}

  void spend(std::int64_t amount) { require_within(spent_ += amount, limit_, what_); }

 private:
  std::int64_t limit_;
  const char* what_;
  std::int64_t spent_ = 0;
};

}  // namespace shardkeep
