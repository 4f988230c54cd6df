#pragma once

#include <cstdint>
#include <functional>
#include <ostream>
#include <string_view>

#include "dice.h"

namespace shardkeep::simulation {

/// Everything that happens in a run, as a hash and, if there is a stream, as text.
class Trace {
 public:
  explicit Trace(std::ostream* out) : out_(out) {}

  void note(Time time, std::string_view who, std::string_view verb, std::string_view object) {
    for (const std::string_view part : {who, verb, object}) {
      hash_ = Dice(hash_ + time.count() + std::hash<std::string_view>{}(part)).bits();
    }
    if (out_ != nullptr)
      *out_ << time.count() << '\t' << who << '\t' << verb << ' ' << object << '\n';
  }

  [[nodiscard]] std::uint64_t hash() const { return hash_; }

 private:
  std::ostream* out_;
  std::uint64_t hash_ = 0;
};

}  // namespace shardkeep::simulation
