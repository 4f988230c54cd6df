// What one thread takes of the processor and the heap, and what it receives from its Group.
#pragma once

#include <cstdint>
#include <functional>

#include "communication/group.h"

namespace shardkeep::scale {

struct Cost {
  double seconds = 0;
  std::int64_t peak_bytes = 0;
};

/// The processor time and the rise of the heap that `work` causes on this thread. Time within a
/// MeteredGroup is left out: it goes to one lock that thousands of threads want, which no real job
/// has. control.py times a real store.
Cost cost_of(const std::function<void()>& work);

/// A Group that passes every call on to a real one, and counts the traffic.
class MeteredGroup final : public Group {
 public:
  explicit MeteredGroup(Group& real) : real_(&real) {}

  [[nodiscard]] int rank() const override { return real_->rank(); }
  [[nodiscard]] int size() const override { return real_->size(); }
  void set(const Entries& entries, const Poll& poll) override;
  Values get(const Keys& keys, const Poll& poll) override;
  void erase(const Keys& keys, const Poll& poll) override;
  std::string claim(const std::string& key, const std::string& value, const Poll& poll) override {
    return real_->claim(key, value, poll);
  }
  std::unique_ptr<Link> connect(const std::string& name, std::chrono::microseconds timeout,
                                const Poll& poll) override {
    return real_->connect(name, timeout, poll);
  }

  std::int64_t received_bytes = 0;
  /// On any rank but 0, one for each round, and one each to start and to finish.
  int messages_sent = 0;

 private:
  Group* real_;
};

/// Runs `work` on a thread for each rank. Any failure ends the program.
void on_each_rank(int ranks, const std::function<void(int)>& work);

}  // namespace shardkeep::scale
