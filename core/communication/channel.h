// Several calls at once on the same ranks.
#pragma once

#include <string>
#include <utility>

#include "communication/group.h"
#include "communication/session_keys.h"

namespace shardkeep {

/// The ranks of another Group, with a key prefix and a CallHistory of their own. A call on a
/// channel can run beside a call on that Group, or on another channel. The Group must outlive the
/// channel.
class Channel final : public Group {
 public:
  /// All ranks pass the same `name`, which no other channel has.
  Channel(Group& group, const std::string& name) : group_(&group), prefix_(name + "/") {}
  Channel(const Channel&) = delete;
  Channel& operator=(const Channel&) = delete;
  /// Leaves the channel's last keys for the Group's next call to erase.
  ~Channel() override {
    Keys stale = history().take_stale();
    if (group_->rank() != 0) return;
    if (group_->combiner() != nullptr) stale.emplace_back(SessionKeys::kCurrent);
    group_->history().note_stale(with_prefix(std::move(stale)));
  }

  [[nodiscard]] std::string name() const { return prefix_.substr(0, prefix_.size() - 1); }
  [[nodiscard]] int rank() const override { return group_->rank(); }
  [[nodiscard]] int size() const override { return group_->size(); }

  void set(const Entries& entries, const Poll& poll) override {
    Entries prefixed = entries;
    for (auto& [key, value] : prefixed) key.insert(0, prefix_);
    group_->set(prefixed, poll);
  }
  Values get(const Keys& keys, const Poll& poll) override {
    return group_->get(with_prefix(keys), poll);
  }
  void erase(const Keys& keys, const Poll& poll) override {
    group_->erase(with_prefix(keys), poll);
  }
  std::string claim(const std::string& key, const std::string& value, const Poll& poll) override {
    return group_->claim(prefix_ + key, value, poll);
  }
  std::unique_ptr<Link> connect(const std::string& name, std::chrono::microseconds timeout,
                                const Poll& poll) override {
    return group_->connect(prefix_ + name, timeout, poll);
  }
  [[nodiscard]] bool has_direct_links() const override { return group_->has_direct_links(); }
  Combiner* combiner() override { return group_->combiner(); }
  [[nodiscard]] std::string key_prefix() const override { return group_->key_prefix() + prefix_; }

 private:
  [[nodiscard]] Keys with_prefix(Keys keys) const {
    for (std::string& key : keys) key.insert(0, prefix_);
    return keys;
  }

  Group* group_;
  std::string prefix_;
};

}  // namespace shardkeep
