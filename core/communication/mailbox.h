// Messages of any length on a key-value store whose values are short.
#pragma once

#include <cstdint>
#include <map>
#include <string>

#include "communication/group.h"

namespace shardkeep {

/// Cuts messages into values that a Group takes, and joins them again. No method waits for another
/// rank. Each calls `poll` and fails as the Group does.
class Mailbox {
 public:
  explicit Mailbox(Group& group) : group_(&group) {}

  /// Posts each message under its key.
  void post(const Group::Entries& messages, const Poll& poll);

  /// Posts a message that fits in one value, unless the key has one. Returns what the key then has.
  std::string claim(const std::string& key, const std::string& message, const Poll& poll);

  /// The message that each key has now, or nothing for a key that has none.
  Group::Values peek(const Group::Keys& keys, const Poll& poll);

  /// Removes messages, with all their parts. This mailbox must have posted or read each of them.
  void erase(Group::Keys keys, const Poll& poll);

 private:
  Group* group_;
  std::map<std::string, std::uint32_t> extra_parts_;  // of each long message, for erase()
};

}  // namespace shardkeep
