#include "scheduler.h"

#include <stdexcept>
#include <utility>

namespace shardkeep::simulation {
namespace {

using namespace std::chrono_literals;

/// Stacks are slow to map, so they serve one run after another.
std::vector<std::unique_ptr<Fiber>> idle_fibers;

}  // namespace

class Scheduler::FiberCrew final : public ThreadSet {
 public:
  explicit FiberCrew(Scheduler& scheduler) : scheduler_(&scheduler) {}
  FiberCrew(const FiberCrew&) = delete;
  FiberCrew& operator=(const FiberCrew&) = delete;
  ~FiberCrew() override {
    if (working_ > 0) wait();
  }

  void start(std::function<void()> body) override {
    ++working_;
    scheduler_->spawn(scheduler_->process(), [this, body = std::move(body)] {
      body();
      if (--working_ == 0 && waiter_ != nullptr) scheduler_->wake(*waiter_, scheduler_->now_);
    });
  }

  bool ends_within(Time duration) override {
    if (working_ > 0) {
      scheduler_->wake(*scheduler_->running_, scheduler_->now_ + duration);
      wait();
    }
    scheduler_->require_life();
    return working_ == 0;
  }

 private:
  void wait() {
    waiter_ = scheduler_->running_;
    waiter_->fiber->suspend();
    waiter_ = nullptr;
  }

  Scheduler* scheduler_;
  int working_ = 0;
  Thread* waiter_ = nullptr;
};

class Scheduler::FiberCondition final : public Condition {
 public:
  explicit FiberCondition(Scheduler& scheduler) : scheduler_(&scheduler) {}

  void wait(std::unique_lock<std::mutex>& lock, std::optional<Time> limit) override {
    Thread* self = waiters_.emplace_back(scheduler_->running_);
    if (limit) scheduler_->wake(*self, scheduler_->now_ + *limit);
    lock.unlock();
    self->fiber->suspend();
    lock.lock();
    std::erase(waiters_, self);
    scheduler_->require_life();
  }

  void notify_all() override {
    for (Thread* waiter : waiters_) scheduler_->wake(*waiter, scheduler_->now_);
  }

 private:
  Scheduler* scheduler_;
  std::vector<Thread*> waiters_;
};

Scheduler::Scheduler(Dice dice) : dice_(dice) { replace(this); }

Scheduler::~Scheduler() { replace(nullptr); }

Process& Scheduler::launch(Process process, std::function<void()> body) {
  Process& launched = processes_.emplace_back(std::move(process));
  spawn(launched, [body = std::move(body)] {
    try {
      body();
    } catch (const Killed&) {  // NOLINT(bugprone-empty-catch): the process has ended
    }
  });
  return launched;
}

void Scheduler::spawn(Process& process, std::function<void()> body) {
  if (idle_fibers.empty()) idle_fibers.push_back(std::make_unique<Fiber>());
  Thread& thread = threads_.emplace_back(Thread{&process, std::move(idle_fibers.back())});
  idle_fibers.pop_back();
  thread.fiber->assign(std::move(body));
  wake(thread, now_ + dice_.below(100us));
}

void Scheduler::wake(Thread& thread, Time time) {
  alarms_.push({time, thread.ticket = ++tickets_, &thread});
}

void Scheduler::run() {
  while (!alarms_.empty()) {
    const Alarm alarm = alarms_.top();
    alarms_.pop();
    Thread& thread = *alarm.thread;
    if (alarm.ticket != thread.ticket) continue;
    now_ = alarm.time;
    if (now_ < thread.process->frozen_until) {
      wake(thread, thread.process->frozen_until);
      continue;
    }
    running_ = &thread;
    thread.fiber->resume();
    if (thread.fiber->is_idle()) idle_fibers.push_back(std::move(thread.fiber));
  }
  for (const Thread& thread : threads_) {
    if (thread.fiber) throw std::logic_error(thread.process->name + " is deadlocked");
  }
  threads_.clear();
}

void Scheduler::require_life() {
  Process& self = process();
  if (!self.is_dead && now_ - self.excused > self.must_end_by) self.is_dead = self.has_hung = true;
  if (self.is_dead) throw Killed();  // NOLINT(bugprone-std-exception-baseclass)
}

void Scheduler::pass(Time duration) {
  wake(*running_, now_ + duration);
  running_->fiber->suspend();
  require_life();
}

Time Scheduler::unix_time() { return std::chrono::years(56) + now_ + process().clock_error; }

void Scheduler::sleep(Time duration) { pass(duration + dice_.below(6 * duration + 600us)); }

std::unique_ptr<ThreadSet> Scheduler::make_thread_set() {
  return std::make_unique<FiberCrew>(*this);
}

std::unique_ptr<Condition> Scheduler::make_condition() {
  return std::make_unique<FiberCondition>(*this);
}

}  // namespace shardkeep::simulation
