// The refusal of what is past one of the limits.
#pragma once

#include <cstdint>

#include "base/error.h"

namespace shardkeep {

/// `what` is the unit of the limit, and names it: "bytes in a manifest".
inline void require_within(std::int64_t amount, std::int64_t limit, const char* what) {
  if (amount > limit) fail("it is past the limit of ", limit, " ", what);
}

/// A limit on a sum.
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
