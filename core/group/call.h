// Whether the ranks that have met are making the same call.
#pragma once

#include <cstdint>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

namespace shardkeep {

struct Call {
  std::string verb;
  /// Ranks agree if either form is the same on all. So `~/run` may lie in another home on each
  /// host, and one rank may spell out what another gives as a relative path.
  std::string typed_path;
  std::string resolved_path;

  [[nodiscard]] std::string signature() const { return verb + " " + typed_path; }
  static auto fields(auto& self) {
    return std::tie(self.verb, self.typed_path, self.resolved_path);
  }
};

struct Arrival {
  Call call;
  std::int64_t number = 0;
  std::vector<std::pair<std::int64_t, std::string>> abandoned;

  static auto fields(auto& self) { return std::tie(self.call, self.number, self.abandoned); }
};

struct Roll {
  /// Ranks that are only now making a call which others have given up. Pairing them with the
  /// next call would mix two training steps in one checkpoint.
  std::vector<int> late;
  /// The number under which the call goes ahead if none is late. A rank that is behind but not
  /// late has skipped a call, and catches up.
  std::int64_t number = 0;

  static auto fields(auto& self) { return std::tie(self.late, self.number); }
};

/// Throws if the ranks disagree on the verb or the path.
Roll call_roll(const std::vector<Arrival>& arrivals);

}  // namespace shardkeep
