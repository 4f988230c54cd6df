#pragma once

#include <cstdint>
#include <vector>

namespace shardkeep {

/// Notes some signals while it lives, and they no longer end the process. Handlers that they had
/// before still run. In a forked child they are as they were. Any thread may use it.
class SignalWatch {
 public:
  explicit SignalWatch(std::vector<int> signals);
  SignalWatch(const SignalWatch&) = delete;
  SignalWatch& operator=(const SignalWatch&) = delete;
  ~SignalWatch();

  /// One that came since the last call, or 0. If a handler has taken its place, it goes in front
  /// again.
  int take();

  /// Like take(), but leaves the signal handlers as they are.
  int take_quietly();

  /// Some manager of this process has saved its step in answer to a signal.
  static void note_answer();
  /// Whether that has happened since this watch began. The program then ends in its own time.
  [[nodiscard]] bool is_answered() const;

  /// Ends the process by this signal, unless the program had a handler for it or ignored it.
  static void act_as_unwatched(int number);

  /// Whether the signal would end the process now.
  static bool is_fatal(int number);

 private:
  std::vector<int> signals_;
  std::vector<std::uint64_t> seen_;
  int process_;
  std::uint64_t earlier_answers_;
};

}  // namespace shardkeep
