#pragma once

#include <array>
#include <cstddef>
#include <functional>

#include "base/poll.h"

namespace shardkeep::simulation {

/// A stack that runs on the caller's thread until it gives way. It keeps its own PollScope and its
/// own exceptions in flight, as a thread would.
class Fiber {
 public:
  Fiber();
  Fiber(const Fiber&) = delete;
  Fiber& operator=(const Fiber&) = delete;
  ~Fiber();

  /// Gives an idle fiber its work. `body` must not throw.
  void assign(std::function<void()> body) { body_ = std::move(body); }
  [[nodiscard]] bool is_idle() const { return !body_; }

  /// From outside: runs it until it suspends itself, or its body returns.
  void resume();
  void suspend();

 private:
  using Registers = std::array<void*, 5>;
  /// __cxa_eh_globals of the Itanium C++ ABI.
  struct Exceptions {
    void* caught = nullptr;
    unsigned uncaught = 0;
  };

  static void enter();
  void swap_thread_state();

  std::function<void()> body_;
  void* stack_;
  bool has_started_ = false;
  Registers inside_{};
  Registers outside_{};
  const void* outer_stack_ = nullptr;
  std::size_t outer_stack_bytes_ = 0;
  Exceptions exceptions_;
  const PollScope* scope_ = nullptr;
};

}  // namespace shardkeep::simulation
