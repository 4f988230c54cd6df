// The system's threads.
#include "base/threads.h"

#include <sched.h>

#include <algorithm>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#include "base/limits.h"

namespace shardkeep {
namespace {

class SystemThreadSet final : public ThreadSet {
 public:
  ~SystemThreadSet() override {
    for (std::thread& thread : threads_) thread.join();
  }

  void start(std::function<void()> body) override {
    threads_.emplace_back([this, body = std::move(body)] {
      body();
      const std::scoped_lock lock(mutex_);
      ++ended_;
      thread_ended_.notify_all();
    });
  }

  bool ends_within(Clock::Duration duration) override {
    std::unique_lock lock(mutex_);
    return thread_ended_.wait_for(lock, duration, [this] { return ended_ == threads_.size(); });
  }

 private:
  std::mutex mutex_;
  std::condition_variable thread_ended_;
  std::size_t ended_ = 0;
  std::vector<std::thread> threads_;
};

class SystemCondition final : public Condition {
 public:
  void wait(std::unique_lock<std::mutex>& lock, std::optional<Clock::Duration> limit) override {
    if (limit) {
      variable_.wait_for(lock, *limit);
    } else {
      variable_.wait(lock);  // NOLINT(bugprone-spuriously-wake-up-functions): the caller loops
    }
  }
  void notify_all() override { variable_.notify_all(); }

 private:
  std::condition_variable variable_;
};

Threads* replacement = nullptr;

}  // namespace

int Threads::usable() {
  cpu_set_t allowed;
  const int cores = sched_getaffinity(0, sizeof allowed, &allowed) == 0
                        ? CPU_COUNT(&allowed)
                        : static_cast<int>(std::thread::hardware_concurrency());
  return std::clamp(cores, 1, limits::kThreads);
}

std::unique_ptr<ThreadSet> Threads::make_thread_set() {
  return std::make_unique<SystemThreadSet>();
}

std::unique_ptr<Condition> Threads::make_condition() { return std::make_unique<SystemCondition>(); }

Threads& Threads::current() {
  // Never destroyed, as a background save may outlast main().
  static auto* const system = new Threads;
  return replacement != nullptr ? *replacement : *system;
}

void Threads::replace(Threads* threads) { replacement = threads; }

}  // namespace shardkeep
