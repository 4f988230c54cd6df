// The key-value store and the links of such a group are maps under one mutex.
#include "communication/thread_group.h"

#include <condition_variable>
#include <deque>
#include <map>
#include <mutex>
#include <tuple>
#include <unordered_map>

#include "base/error.h"

namespace shardkeep {
namespace {

/// What all ranks of one group share.
struct Shared {
  std::mutex mutex;
  std::condition_variable sent;
  std::unordered_map<std::string, std::string> entries;
  /// The transfers that were sent but not yet received, by the link's name, sender and receiver.
  std::map<std::tuple<std::string, int, int>, std::deque<std::string>> in_transit;
};

class ThreadLink final : public Link {
 public:
  ThreadLink(std::shared_ptr<Shared> shared, std::string name, int rank)
      : shared_(std::move(shared)), name_(std::move(name)), rank_(rank) {}

  void exchange(const std::optional<Transfer>& send, const std::optional<Transfer>& receive,
                const Poll& poll) override {
    std::unique_lock lock(shared_->mutex);
    if (send) {
      shared_->in_transit[{name_, rank_, send->peer}].emplace_back(
          text_of(send->buffer->slice(0, send->bytes)));
      shared_->sent.notify_all();
    }
    if (!receive) return;
    const std::tuple route{name_, receive->peer, rank_};
    while (!shared_->sent.wait_for(lock, limits::kPollInterval,
                                   [&] { return shared_->in_transit.contains(route); })) {
      lock.unlock();
      poll();
      lock.lock();
    }
    auto& queue = shared_->in_transit[route];
    if (std::ssize(queue.front()) != receive->bytes) {
      fail(ErrorCode::Other, "a transfer has the wrong length");
    }
    std::memcpy(receive->buffer->data(), queue.front().data(), receive->bytes);
    queue.pop_front();
    if (queue.empty()) shared_->in_transit.erase(route);
  }

 private:
  std::shared_ptr<Shared> shared_;
  std::string name_;
  int rank_;
};

class ThreadGroup final : public Group {
 public:
  ThreadGroup(std::shared_ptr<Shared> shared, int rank, int size)
      : shared_(std::move(shared)), rank_(rank), size_(size) {}

  [[nodiscard]] int rank() const override { return rank_; }
  [[nodiscard]] int size() const override { return size_; }

  void set(const Entries& entries, const Poll& /*poll*/) override {
    const std::scoped_lock lock(shared_->mutex);
    for (const auto& [key, value] : entries) shared_->entries[key] = value;
  }

  Values get(const Keys& keys, const Poll& /*poll*/) override {
    const std::scoped_lock lock(shared_->mutex);
    Values values(keys.size());
    for (std::size_t i = 0; i < keys.size(); ++i) {
      const auto found = shared_->entries.find(keys[i]);
      if (found != shared_->entries.end()) values[i] = found->second;
    }
    return values;
  }

  void erase(const Keys& keys, const Poll& /*poll*/) override {
    const std::scoped_lock lock(shared_->mutex);
    for (const std::string& key : keys) shared_->entries.erase(key);
  }

  std::string claim(const std::string& key, const std::string& value,
                    const Poll& /*poll*/) override {
    const std::scoped_lock lock(shared_->mutex);
    return shared_->entries.try_emplace(key, value).first->second;
  }

  std::unique_ptr<Link> connect(const std::string& name, std::chrono::microseconds /*timeout*/,
                                const Poll& /*poll*/) override {
    return std::make_unique<ThreadLink>(shared_, name, rank_);
  }

 private:
  std::shared_ptr<Shared> shared_;
  int rank_;
  int size_;
};

}  // namespace

std::vector<std::unique_ptr<Group>> make_thread_groups(int size) {
  const auto shared = std::make_shared<Shared>();
  std::vector<std::unique_ptr<Group>> groups;
  groups.reserve(size);
  for (int rank = 0; rank < size; ++rank) {
    groups.push_back(std::make_unique<ThreadGroup>(shared, rank, size));
  }
  return groups;
}

}  // namespace shardkeep
