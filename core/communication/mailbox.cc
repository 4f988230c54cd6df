// A message is stored as a head under its key, and any extra parts under "KEY+1", "KEY+2" and so
// on. The head holds the number of extra parts, and then the start of the message. It is set last,
// so whoever sees it can read the whole message.
#include "communication/mailbox.h"

#include "base/budget.h"
#include "base/limits.h"

namespace shardkeep {
namespace {

using PartCount = std::uint32_t;
constexpr std::size_t kPartBytes = limits::kControlValueBytes - sizeof(PartCount);

Group::Keys part_keys(const std::string& key, PartCount count) {
  require_within(count, limits::kMessageParts, "parts in a message between ranks");
  Group::Keys keys;
  for (PartCount part = 1; part <= count; ++part) keys.push_back(concat(key, "+", part));
  return keys;
}

}  // namespace

void Mailbox::post(const Group::Entries& messages, const Poll& poll) {
  Group::Entries entries;
  for (const auto& [key, message] : messages) {
    const auto extra = static_cast<PartCount>(message.size() / kPartBytes);
    std::size_t offset = 0;
    for (std::string& part_key : part_keys(key, extra)) {
      offset += kPartBytes;
      entries.emplace_back(std::move(part_key), message.substr(offset, kPartBytes));
    }
    std::string head;
    append_as<PartCount>(head, extra);
    entries.emplace_back(key, head.append(message, 0, kPartBytes));
    if (extra > 0) extra_parts_[key] = extra;
  }
  if (!entries.empty()) group_->set(entries, poll);
}

std::string Mailbox::claim(const std::string& key, const std::string& message, const Poll& poll) {
  std::string head;
  append_as<PartCount>(head, 0);
  return group_->claim(key, head + message, poll).erase(0, sizeof(PartCount));
}

Group::Values Mailbox::peek(const Group::Keys& keys, const Poll& poll) {
  if (keys.empty()) return {};
  Group::Values messages = group_->get(keys, poll);
  for (std::size_t i = 0; i < keys.size(); ++i) {
    std::optional<std::string>& message = messages[i];
    if (!message) continue;
    if (message->size() < sizeof(PartCount)) {
      fail(ErrorCode::Conflict, "the key ", keys[i], " is not shardkeep's");
    }
    const auto extra = load_as<PartCount>(message->data());
    message->erase(0, sizeof(PartCount));
    if (extra == 0) continue;
    const Group::Keys parts = part_keys(keys[i], extra);
    extra_parts_[keys[i]] = extra;
    for (const auto& part : group_->get(parts, poll)) {
      if (!part) {  // erased meanwhile
        message.reset();
        break;
      }
      *message += *part;
    }
  }
  return messages;
}

void Mailbox::erase(Group::Keys keys, const Poll& poll) {
  const std::size_t heads = keys.size();
  for (std::size_t i = 0; i < heads; ++i) {
    if (const auto extra = extra_parts_.extract(keys[i])) {
      for (std::string& key : part_keys(keys[i], extra.mapped())) keys.push_back(std::move(key));
    }
  }
  if (!keys.empty()) group_->erase(keys, poll);
}

}  // namespace shardkeep
