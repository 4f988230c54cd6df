// Whether the ranks that have met are making the same call.
//
// Ranks number their calls. After a call that some rank never joined, the numbers differ, and that
// rank may be late for it or may have skipped it. To guess wrong would mix two training steps in
// one checkpoint, so ranks go on together only when the paths show which it is.
#pragma once

#include <cstdint>
#include <string>
#include <tuple>
#include <vector>

namespace shardkeep {

struct Call {
  std::string verb;
  /// Ranks agree if either form is the same on all. So `~/run` may lie in another home on each
  /// host, and one rank may spell out what another gives as a relative path.
  std::string typed_path;
  std::string resolved_path;

  [[nodiscard]] bool resembles(const Call& other) const {
    return verb == other.verb &&
           (typed_path == other.typed_path || resolved_path == other.resolved_path);
  }
  static auto fields(auto& self) {
    return std::tie(self.verb, self.typed_path, self.resolved_path);
  }
};

struct Arrival {
  Call call;
  std::int64_t number = 0;
  /// The calls that this rank has given up since the ranks were last in step.
  std::vector<Call> abandoned;

  static auto fields(auto& self) { return std::tie(self.call, self.number, self.abandoned); }
};

struct JoinResult {
  /// Ranks that are only now making a call which others have given up. They fail, and the others
  /// wait for their next call.
  std::vector<int> late;
  /// The number under which the call goes ahead if none is late.
  std::int64_t number = 0;

  static auto fields(auto& self) { return std::tie(self.late, self.number); }
};

/// Throws if the ranks disagree on the verb or the path, or may be out of step.
JoinResult check_arrivals(const std::vector<Arrival>& arrivals);

}  // namespace shardkeep
