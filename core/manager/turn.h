// The lock that lets one thread at a time into a Manager's collective calls.
#pragma once

#include "base/advice.h"
#include "manager/manager.h"

namespace shardkeep {

/// While it lives, this thread is the one that is in a call of the manager. Another thread waits
/// for its turn. The same thread, as in a signal handler, would wait for itself, and so it throws.
class Manager::Turn {
 public:
  explicit Turn(Manager& manager) : caller_(&manager.caller_) {
    const std::thread::id self = std::this_thread::get_id();
    if (*caller_ == self) fail_for_nested_call();
    sleep_until(*manager.clock_, [&] {
      std::thread::id nobody;
      if (caller_->compare_exchange_strong(nobody, self)) return true;
      manager.options_.session.interrupt();
      return false;
    });
  }
  Turn(const Turn&) = delete;
  Turn& operator=(const Turn&) = delete;
  ~Turn() { *caller_ = std::thread::id(); }

  [[noreturn]] static void fail_for_nested_call() {
    fail(ErrorCode::Usage,
         "the manager was called from within one of its own calls, as by a signal handler",
         advice(Advice::WatchSignal));
  }

 private:
  std::atomic<std::thread::id>* caller_;
};

}  // namespace shardkeep
