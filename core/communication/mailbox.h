#pragma once

#include <cstdint>
#include <map>
#include <string>

#include "communication/group.h"

namespace shardkeep {

/// Messages of any size on a Group, whose own values are small.
class Mailbox {
 public:
  explicit Mailbox(Group& group) : group_(&group) {}

  void post(const Group::Entries& messages, const Poll& poll);

  /// Posts a message that fits in one value, unless the key has one. Returns the one that it has.
  std::string claim(const std::string& key, const std::string& message, const Poll& poll);

  /// The messages that are there now.
  Group::Values peek(const Group::Keys& keys, const Poll& poll);

  /// Removes messages that this mailbox has posted or seen.
  void erase(Group::Keys keys, const Poll& poll);

 private:
  Group* group_;
  std::map<std::string, std::uint32_t> extra_parts_;
};

}  // namespace shardkeep
