#include "manager/signal_watch.h"

#include <unistd.h>

#include <array>
#include <atomic>
#include <csignal>
#include <mutex>
#include <utility>

namespace shardkeep {
namespace {

struct Slot {
  std::atomic<std::uint64_t> count = 0;
  std::atomic<bool> is_passing_on = false;
  struct sigaction earlier{};
  pid_t process = 0;
  int watches = 0;
};

std::array<Slot, NSIG> slots;
std::mutex slots_mutex;
std::atomic<std::uint64_t> answers = 0;

bool has_handler(const struct sigaction& action) {
  return action.sa_handler != SIG_DFL && action.sa_handler != SIG_IGN;
}

void on_signal(int number, siginfo_t* details, void* context) {
  Slot& slot = slots[number];
  ++slot.count;
  if (!has_handler(slot.earlier)) {
    if (::getpid() == slot.process) return;
    ::sigaction(number, &slot.earlier, nullptr);
    static_cast<void>(::raise(number));
    return;
  }
  if (slot.is_passing_on.exchange(true)) return;  // that handler has this one as its earlier one
  if ((slot.earlier.sa_flags & SA_SIGINFO) != 0) {
    slot.earlier.sa_sigaction(number, details, context);
  } else {
    slot.earlier.sa_handler(number);
  }
  slot.is_passing_on = false;
}

bool is_in_front(int number, struct sigaction& current) {
  return ::sigaction(number, nullptr, &current) == 0 && current.sa_sigaction == on_signal;
}

void go_in_front(int number) {
  struct sigaction current{};
  slots[number].process = ::getpid();
  if (is_in_front(number, current)) return;
  struct sigaction ours{};
  ours.sa_sigaction = on_signal;
  // Python's handlers count on interrupted system calls. Without one, nobody expects them.
  ours.sa_flags =
      SA_SIGINFO | SA_ONSTACK | (has_handler(current) ? current.sa_flags & SA_RESTART : SA_RESTART);
  slots[number].earlier = current;
  ::sigaction(number, &ours, nullptr);
}

}  // namespace

SignalWatch::SignalWatch(std::vector<int> signals)
    : signals_(std::move(signals)), process_(::getpid()), earlier_answers_(answers) {
  const std::scoped_lock lock(slots_mutex);
  for (const int number : signals_) {
    if (slots.at(number).process != process_) slots[number].watches = 0;  // those were the parent's
    ++slots[number].watches;
    seen_.push_back(slots[number].count);
    go_in_front(number);
  }
}

SignalWatch::~SignalWatch() {
  if (::getpid() != process_) return;
  const std::scoped_lock lock(slots_mutex);
  for (const int number : signals_) {
    struct sigaction current{};
    if (--slots[number].watches == 0 && is_in_front(number, current)) {
      ::sigaction(number, &slots[number].earlier, nullptr);
    }
  }
}

int SignalWatch::take() {
  {
    const std::scoped_lock lock(slots_mutex);
    for (const int number : signals_) go_in_front(number);
  }
  return take_quietly();
}

int SignalWatch::take_quietly() {
  int found = 0;
  for (std::size_t i = 0; i < signals_.size(); ++i) {
    const std::uint64_t count = slots[signals_[i]].count;
    if (std::exchange(seen_[i], count) != count) found = signals_[i];
  }
  return found;
}

void SignalWatch::note_answer() { ++answers; }

bool SignalWatch::is_answered() const { return answers != earlier_answers_; }

void SignalWatch::act_as_unwatched(int number) {
  const std::scoped_lock lock(slots_mutex);
  if (slots.at(number).earlier.sa_handler != SIG_DFL) return;
  ::sigaction(number, &slots[number].earlier, nullptr);
  ::kill(::getpid(), number);
}

bool SignalWatch::is_fatal(int number) {
  struct sigaction current{};
  return ::sigaction(number, nullptr, &current) == 0 && current.sa_handler == SIG_DFL;
}

}  // namespace shardkeep
