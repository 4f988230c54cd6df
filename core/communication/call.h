// Whether the ranks that have met are making the same call.
//
// Each rank numbers its calls on a group. After a call that some rank never joined, the numbers
// differ: that rank may be late for the call, or may have skipped it. To guess wrong would mix two
// training steps in one checkpoint, so ranks go on together only when the paths show which it is.
#pragma once

#include <atomic>
#include <cstdint>
#include <mutex>
#include <string>
#include <tuple>
#include <vector>

namespace shardkeep {

/// What a rank was asked to do, such as to "save" to a path.
struct Call {
  std::string verb;
  /// The path as the caller gave it, and the absolute path that it means on this rank. Ranks agree
  /// if either form is the same on all. So `~/run` may lie in another home on each host, and one
  /// rank may spell out what another gives as a relative path.
  std::string typed_path;
  std::string resolved_path;

  /// Whether the verbs are equal, and at least one form of the paths.
  [[nodiscard]] bool resembles(const Call& other) const {
    return verb == other.verb &&
           (typed_path == other.typed_path || resolved_path == other.resolved_path);
  }
  static auto fields(auto& self) {
    return std::tie(self.verb, self.typed_path, self.resolved_path);
  }
};

/// What a rank remembers between its calls on a group, so that each pairs with the same call on the
/// other ranks.
struct CallHistory {
  /// True while a session holds the group. Only one at a time may.
  std::atomic<bool> in_call{false};
  std::int64_t next_number = 0;
  /// The calls that this rank has given up since the ranks were last in step.
  std::vector<Call> abandoned;
  /// True once the ranks have tried to connect to each other, and could not.
  bool has_failed_to_link = false;
  /// On the combined route, the id of the last session that this rank was in.
  std::string last_session_id;

  /// Adds a call to `abandoned`, unless one that resembles it is there.
  void note_abandoned(const Call& call);

  /// On rank 0: notes keys that a slow rank may still use, but none that has come to the group's
  /// next call. That call takes and erases them. Any thread may call these.
  void note_stale(const std::vector<std::string>& keys);
  std::vector<std::string> take_stale();

 private:
  std::mutex mutex_;
  std::vector<std::string> stale_keys_;
};

/// A rank's message in the first round of a session.
struct Arrival {
  Call call;
  std::int64_t number = 0;
  /// See CallHistory::abandoned.
  std::vector<Call> abandoned;
  /// Whether this rank has a Combiner whose hosts are still to be set up.
  bool lacks_host = false;

  static auto fields(auto& self) {
    return std::tie(self.call, self.number, self.abandoned, self.lacks_host);
  }
};

/// Rank 0's reply to the arrivals.
struct JoinResult {
  /// The ranks that are only now making a call which others have given up. A late rank fails, and
  /// the others wait for its next call.
  std::vector<int> late;
  /// The number under which the call goes ahead if none is late.
  std::int64_t number = 0;
  bool sets_up_hosts = false;

  static auto fields(auto& self) { return std::tie(self.late, self.number, self.sets_up_hosts); }
};

/// Decides whether the call goes ahead. Throws ErrorCode::PathsDiffer if the ranks disagree on the
/// path, and ErrorCode::Mismatch if they disagree on the verb or may be out of step.
JoinResult check_arrivals(const std::vector<Arrival>& arrivals);

}  // namespace shardkeep
