// How one rank's failure reaches the other ranks of a session.
#pragma once

#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "base/error.h"
#include "communication/mailbox.h"
#include "communication/session_keys.h"

namespace shardkeep {

/// A failure that ends a session, as it is posted under the abort key.
struct Abort {
  std::string message;
  /// True if the rank failed before it allowed the commit, so that there will never be one.
  bool rules_out_commit = false;
  /// The ranks that the failed rank found missing. Rank 0 does not wait for their goodbyes.
  std::vector<int> missing;
  ErrorDetails details;

  static auto fields(auto& self) {
    return std::tie(self.message, self.rules_out_commit, self.missing, self.details);
  }
};

/// One rank's use of the abort key. Of ranks that fail at once, exactly one claims the key. All
/// ranks then raise that rank's failure, and so all react alike.
class AbortKey {
 public:
  /// `mailbox` and `keys` must outlive the object.
  AbortKey(Mailbox& mailbox, const SessionKeys& keys) : mailbox_(&mailbox), keys_(&keys) {}

  /// The failure that ends the session, once this rank knows of one.
  [[nodiscard]] const std::optional<Abort>& failure() const { return failure_; }

  /// Reads the key, and throws if a rank has failed. The session must have an id. The Error has
  /// ErrorCode::Other whatever the failure was, so that no handler on the way out takes it for a
  /// failure of its own work.
  void check(const Poll& poll);

  /// Posts this rank's failure, if the rendezvous store can be reached. If another rank was first,
  /// that rank's failure leads, as it may well have caused this one. `place` and `cause` are then
  /// added to its message, unless that has `cause` already.
  void publish(Abort own, const std::string& place, const std::string& cause, const Poll& poll);

 private:
  Mailbox* mailbox_;
  const SessionKeys* keys_;
  std::optional<Abort> failure_;
};

}  // namespace shardkeep
