#include "manager/save_queue.h"

#include <unistd.h>

#include <algorithm>
#include <utility>

namespace shardkeep {

void sleep_until(Clock& clock, const std::function<bool()>& done) {
  for (const Clock::Duration start = clock.now(); !done();) {
    clock.sleep(std::clamp<Clock::Duration>((clock.now() - start) / 16, limits::kShortestSleep,
                                            limits::kQueuePollInterval));
  }
}

void SaveQueue::push(const std::shared_ptr<SaveJob>& job, Work work) {
  const Entries earlier = entries();
  const auto entry = std::make_shared<Entry>();
  entry->process = ::getpid();
  {
    const std::scoped_lock lock(mutex_);
    entries_.push_back(entry);
  }
  const auto await_turn = [clock = clock_, earlier] {
    const auto has_ended = [](const auto& other) { return other->has_ended.load(); };
    sleep_until(*clock, [&] { return std::ranges::all_of(earlier, has_ended); });
  };
  try {
    job->launch([job, entry, await_turn, clock = clock_, work = std::move(work)] {
      // Ctrl-C can fail a launch whose thread has started. The session is then the caller's to end.
      sleep_until(*clock, [&] { return entry->launch != Entry::Launch::UnderWay; });
      if (entry->launch == Entry::Launch::Failed) {
        job->end({.failure = Error("it was interrupted as it began")});
        job->take_unseen_failure();
        job->report();
        return;
      }
      const SaveOutcome outcome = work(await_turn);
      await_turn();  // one that failed early ends in its turn too
      job->end(outcome);
      entry->failure = outcome.failure;
      if (entry->failure) entry->failed_job = job;
      entry->has_ended = true;
      job->report();
    });
  } catch (...) {
    entry->launch = Entry::Launch::Failed;
    remove(entry);
    throw;
  }
  entry->launch = Entry::Launch::Done;
}

SaveQueue::Entries SaveQueue::entries() const {
  const std::scoped_lock lock(mutex_);
  Entries own = entries_;
  std::erase_if(own, [](const auto& entry) { return entry->process != ::getpid(); });
  return own;
}

void SaveQueue::remove(const std::shared_ptr<Entry>& entry) {
  const std::scoped_lock lock(mutex_);
  std::erase(entries_, entry);
}

std::size_t SaveQueue::pending() const {
  return std::ranges::count_if(entries(), [](const auto& entry) { return !entry->has_ended; });
}

bool SaveQueue::is_launching() const {
  return std::ranges::any_of(
      entries(), [](const auto& entry) { return entry->launch == Entry::Launch::UnderWay; });
}

std::optional<Error> SaveQueue::take_unseen_failure() {
  for (const std::shared_ptr<Entry>& entry : entries()) {
    if (!entry->has_ended) break;
    remove(entry);
    if (!entry->failure || !entry->failed_job->take_unseen_failure()) continue;
    // A plain copy would share its text with the saving thread's, by a count that TSan cannot see.
    return Error(entry->failure->what(), entry->failure->details());
  }
  return std::nullopt;
}

}  // namespace shardkeep
