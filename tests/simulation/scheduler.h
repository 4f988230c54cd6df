// Runs every thread of every simulated process on one real thread, in the order of simulated time.
#pragma once

#include <deque>
#include <functional>
#include <queue>
#include <string>
#include <vector>

#include "base/threads.h"
#include "dice.h"
#include "fiber.h"

namespace shardkeep::simulation {

/// Unwinds the threads of a process that has died. No handler of the engine takes it for a failure,
/// and nothing that runs meanwhile reaches storage or a peer.
struct Killed {};

struct Process {
  std::string name;
  int job = 0;
  int host = 0;
  int cores = 1;
  /// Multiplies the time that its operations take.
  int slowness = 1;
  Time clock_error{0};

  bool is_dead = false;
  bool is_interrupted = false;
  Time frozen_until{0};
  /// All the time for which it could not run.
  Time excused{0};
  /// If it still runs after this and the excused time, it hangs, and is killed.
  Time must_end_by = Time::max();
  bool has_hung = false;
};

/// While it lives, it is also where the engine gets its threads.
// NOLINTNEXTLINE(misc-multiple-inheritance): two seams, and neither has any state
class Scheduler final : public Clock, public Threads {
 public:
  explicit Scheduler(Dice dice);
  Scheduler(const Scheduler&) = delete;
  Scheduler& operator=(const Scheduler&) = delete;
  ~Scheduler() override;

  Process& launch(Process process, std::function<void()> body);
  /// Until all threads have ended.
  void run();

  /// The one whose thread is running.
  Process& process() { return *running_->process; }
  std::deque<Process>& processes() { return processes_; }

  /// Lets the others run for so long. Throws Killed if this process is dead by then.
  void pass(Time duration);

  Time now() override { return now_; }
  Time unix_time() override;
  /// Oversleeps, as a busy machine does.
  void sleep(Time duration) override;
  std::uint64_t random() override { return dice_.bits(); }

  int usable() override { return process().cores; }
  std::unique_ptr<ThreadSet> make_thread_set() override;
  std::unique_ptr<Condition> make_condition() override;

 private:
  class FiberCrew;
  class FiberCondition;
  struct Thread {
    Process* process;
    std::unique_ptr<Fiber> fiber;
    /// Of its one alarm that still counts.
    std::uint64_t ticket = 0;
  };
  struct Alarm {
    Time time;
    std::uint64_t ticket;
    Thread* thread;

    bool operator>(const Alarm& other) const {
      return time != other.time ? time > other.time : ticket > other.ticket;
    }
  };

  void spawn(Process& process, std::function<void()> body);
  void wake(Thread& thread, Time time);
  void require_life();

  Dice dice_;
  Time now_{0};
  std::uint64_t tickets_ = 0;
  std::deque<Process> processes_;
  std::deque<Thread> threads_;
  std::priority_queue<Alarm, std::vector<Alarm>, std::greater<>> alarms_;
  Thread* running_ = nullptr;
};

}  // namespace shardkeep::simulation
