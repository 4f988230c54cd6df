// The key-value store and the links of such a group are maps under one mutex.
#include "communication/thread_group.h"

#include <algorithm>
#include <condition_variable>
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
  std::condition_variable changed;
  std::unordered_map<std::string, std::string> entries;
  /// The transfers that were sent but not yet received, by the link's name, the sender, the
  /// receiver and the ticket's number.
  std::map<std::tuple<std::string, int, int, int>, std::string> in_transit;
};

class ThreadLink final : public Link {
 public:
  ThreadLink(std::shared_ptr<Shared> shared, std::string name, int rank)
      : shared_(std::move(shared)), name_(std::move(name)), rank_(rank) {}

  void exchange(std::span<const Transfer> sends, std::span<const Transfer> receives,
                const Poll& poll) override {
    std::unique_lock lock(shared_->mutex);
    const auto wait_until = [&](const auto& done) {
      while (!shared_->changed.wait_for(lock, limits::kPollInterval, done)) {
        lock.unlock();
        poll();
        lock.lock();
      }
    };
    for (const Transfer& send : sends) {
      shared_->in_transit[{name_, rank_, send.ticket.peer, send.ticket.number}] =
          text_of(send.data());
    }
    shared_->changed.notify_all();
    for (const Transfer& receive : receives) {
      const std::tuple route{name_, receive.ticket.peer, rank_, receive.ticket.number};
      wait_until([&] { return shared_->in_transit.contains(route); });
      const std::string bytes = std::move(shared_->in_transit.extract(route).mapped());
      if (std::ssize(bytes) != receive.bytes) {
        fail(ErrorCode::Other, "a transfer has the wrong length");
      }
      std::ranges::copy(bytes_of(bytes), receive.data().begin());
      shared_->changed.notify_all();
    }
    // As on a network, a send ends only once it has been received.
    for (const Transfer& send : sends) {
      const std::tuple route{name_, rank_, send.ticket.peer, send.ticket.number};
      wait_until([&] { return !shared_->in_transit.contains(route); });
    }
  }

 private:
  std::shared_ptr<Shared> shared_;
  std::string name_;
  int rank_;
};

class ThreadGroup final : public Group {
 public:
  ThreadGroup(std::shared_ptr<Shared> shared, int rank, int size,
              std::unique_ptr<Combiner> combiner = nullptr)
      : shared_(std::move(shared)), rank_(rank), size_(size), combiner_(std::move(combiner)) {}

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

  Combiner* combiner() override { return combiner_.get(); }

 private:
  std::shared_ptr<Shared> shared_;
  int rank_;
  int size_;
  std::unique_ptr<Combiner> combiner_;
};

class ThreadCombiner final : public Combiner {
 public:
  /// `of_host` is the store of the host with this number.
  ThreadCombiner(std::shared_ptr<Shared> shared, std::shared_ptr<Shared> of_host, int host)
      : shared_(std::move(shared)), of_host_(std::move(of_host)), host_number_(host) {}

  void append(const Group::Entries& entries, const Poll& /*poll*/) override {
    const std::scoped_lock lock(shared_->mutex);
    for (const auto& [key, value] : entries) shared_->entries[key] += value;
  }

  std::string host_name() override { return std::to_string(host_number_); }
  std::string serve(const Poll& /*poll*/) override { return host_name(); }
  std::unique_ptr<Group> reach(const std::string& /*address*/, const Poll& /*poll*/) override {
    return std::make_unique<ThreadGroup>(of_host_, /*rank=*/0, /*size=*/1);
  }

 private:
  std::shared_ptr<Shared> shared_;
  std::shared_ptr<Shared> of_host_;
  int host_number_;
};

}  // namespace

std::vector<std::unique_ptr<Group>> make_thread_groups(int size, int ranks_per_host) {
  const auto shared = std::make_shared<Shared>();
  std::vector<std::unique_ptr<Group>> groups;
  groups.reserve(size);
  std::shared_ptr<Shared> of_host;
  for (int rank = 0; rank < size; ++rank) {
    std::unique_ptr<Combiner> combiner;
    if (ranks_per_host > 0) {
      if (rank % ranks_per_host == 0) of_host = std::make_shared<Shared>();
      combiner = std::make_unique<ThreadCombiner>(shared, of_host, rank / ranks_per_host);
    }
    groups.push_back(std::make_unique<ThreadGroup>(shared, rank, size, std::move(combiner)));
  }
  return groups;
}

}  // namespace shardkeep
