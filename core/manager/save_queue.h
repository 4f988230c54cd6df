// The saves of one manager that go on in the background.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "manager/save_job.h"

namespace shardkeep {

/// A manager's background saves. They write one at a time, in the order in which they were pushed.
/// A failure stays in the queue until it is taken. Any thread may call it, and in a forked child it
/// is empty.
class SaveQueue {
 public:
  explicit SaveQueue(Clock& clock) : clock_(&clock) {}

  /// What a save does on its thread. It is given a function that waits for its turn to write.
  using Work = std::function<SaveOutcome(const std::function<void()>& await_turn)>;
  void push(const std::shared_ptr<SaveJob>& job, Work work);

  /// How many have yet to end.
  [[nodiscard]] std::size_t pending() const;

  /// Whether push() is running, so that its save has not begun.
  [[nodiscard]] bool is_launching() const;

  /// The oldest failure that the caller has not heard of.
  std::optional<Error> take_unseen_failure();

 private:
  struct Entry {
    enum class Launch : std::uint8_t { UnderWay, Done, Failed };

    int process = 0;
    std::atomic<Launch> launch = Launch::UnderWay;
    /// Both are set, for a failure, before `has_ended` is.
    std::shared_ptr<SaveJob> failed_job;
    std::optional<Error> failure;
    std::atomic<bool> has_ended = false;
  };
  using Entries = std::vector<std::shared_ptr<Entry>>;

  [[nodiscard]] Entries entries() const;
  void remove(const std::shared_ptr<Entry>& entry);

  Clock* clock_;
  mutable std::mutex mutex_;  // never held while the caller's code runs
  Entries entries_;
};

/// Sleeps until `done` returns true, for a small share of the time so far between two calls.
void sleep_until(Clock& clock, const std::function<bool()>& done);

}  // namespace shardkeep
