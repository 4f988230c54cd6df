// The Group and the Link on a KeyValueStore.
#include "key_value_group.h"

#include <cstring>
#include <mutex>

#include "base/error.h"
#include "base/limits.h"
#include "communication/mailbox.h"

namespace shardkeep {
namespace {

/// A Link whose transfers are values in the group's store, with stop-and-wait flow control: a
/// sender goes on only once the receiver has taken the value, so the store never holds whole files.
class MailLink final : public Link {
 public:
  MailLink(Group& group, std::string name) : group_(&group), name_(std::move(name)) {}

  void exchange(std::span<const Transfer> sends, std::span<const Transfer> receives,
                const Poll& poll) override {
    Mailbox mailbox(*group_);
    const int rank = group_->rank();
    for (const Transfer& send : sends) {
      const std::string outgoing = key(rank, send.ticket.peer, send.ticket.number);
      mailbox.post({{outgoing, std::string(text_of(send.data()))}}, poll);
    }
    for (const Transfer& receive : receives) {
      const std::string incoming = key(receive.ticket.peer, rank, receive.ticket.number);
      const std::string bytes = await(mailbox, incoming, poll);
      if (std::ssize(bytes) != receive.bytes) {
        fail(ErrorCode::Other, "the store has changed the key ", incoming);
      }
      std::memcpy(receive.data().data(), bytes.data(), bytes.size());
      mailbox.erase({incoming}, poll);
      mailbox.post({{incoming + "/taken", ""}}, poll);
    }
    for (const Transfer& send : sends) {
      const std::string taken = key(rank, send.ticket.peer, send.ticket.number) + "/taken";
      await(mailbox, taken, poll);
      mailbox.erase({taken}, poll);
    }
  }

 private:
  [[nodiscard]] std::string key(int from, int to, int number) const {
    return concat(name_, "/", from, "/", to, "/", number);
  }

  /// Polls for a key, with exponential backoff, and returns its value.
  static std::string await(Mailbox& mailbox, const std::string& key, const Poll& poll) {
    for (Clock::Duration pause = limits::kShortestSleep;; poll()) {
      if (auto message = std::move(mailbox.peek({key}, poll).front())) return std::move(*message);
      Clock::system().sleep(pause);
      pause = std::min<Clock::Duration>(2 * pause, limits::kShortestAbortCheckInterval);
    }
  }

  Group* group_;
  std::string name_;
};

/// Forwards each call to the caller's store, under a prefix of shardkeep's own.
class KeyValueGroup final : public Group {
 public:
  KeyValueGroup(int rank, int size, std::shared_ptr<KeyValueStore> store)
      : rank_(rank), size_(size), store_(std::move(store)) {}

  [[nodiscard]] int rank() const override { return rank_; }
  [[nodiscard]] int size() const override { return size_; }

  void set(const Entries& entries, const Poll& /*poll*/) override {
    use_store([&] {
      for (const auto& [key, value] : entries) store_->set(kPrefix + key, value);
    });
  }

  Values get(const Keys& keys, const Poll& /*poll*/) override {
    Values values;
    use_store([&] {
      for (const std::string& key : keys) values.push_back(store_->get(kPrefix + key));
    });
    return values;
  }

  void erase(const Keys& keys, const Poll& /*poll*/) override {
    use_store([&] {
      for (const std::string& key : keys) store_->erase(kPrefix + key);
    });
  }

  std::string claim(const std::string& key, const std::string& value,
                    const Poll& /*poll*/) override {
    std::string held;
    use_store([&] { held = store_->set_if_absent(kPrefix + key, value); });
    return held;
  }

  std::unique_ptr<Link> connect(const std::string& name, std::chrono::microseconds /*timeout*/,
                                const Poll& /*poll*/) override {
    return std::make_unique<MailLink>(*this, name);
  }
  [[nodiscard]] bool has_direct_links() const override { return false; }

 private:
  static constexpr const char* kPrefix = "shardkeep/";

  /// Runs `work` under the lock, and turns what the caller's store throws into an Error.
  void use_store(const std::function<void()>& work) {
    const std::scoped_lock lock(mutex_);
    try {
      work();
    } catch (const std::exception& error) {
      fail(ErrorCode::Other, "the KeyValueStore failed (", error.what(), ")");
    }
  }

  int rank_;
  int size_;
  std::shared_ptr<KeyValueStore> store_;
  std::mutex mutex_;  // a manager saves on a thread of its own
};

}  // namespace

std::unique_ptr<Group> make_key_value_group(int rank, int size,
                                            std::shared_ptr<KeyValueStore> store) {
  return std::make_unique<KeyValueGroup>(rank, size, std::move(store));
}

}  // namespace shardkeep
