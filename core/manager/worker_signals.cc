#include "manager/worker_signals.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <charconv>
#include <csignal>
#include <cstdint>
#include <string>
#include <string_view>

namespace shardkeep {
namespace {

pid_t trainer_process = 0;
pid_t worker_process = 0;
std::array<char, 32> trainer_status_path{};

/// Safe in a signal handler. False once the trainer has ended.
bool trainer_catches(int number) {
  std::array<char, 8192> buffer{};
  const int file = ::open(trainer_status_path.data(), O_RDONLY | O_CLOEXEC);
  if (file < 0) return false;
  const ssize_t length = ::read(file, buffer.data(), buffer.size());
  ::close(file);
  const std::string_view status(buffer.data(), length < 0 ? 0 : length);
  constexpr std::string_view kField = "SigCgt:\t";
  const std::size_t at = status.find(kField);
  if (at == std::string_view::npos || status.find("State:\tZ") != std::string_view::npos) {
    return false;
  }
  std::uint64_t caught = 0;
  std::from_chars(status.data() + at + kField.size(), status.data() + status.size(), caught, 16);
  return ((caught >> static_cast<unsigned>(number - 1)) & 1U) != 0;
}

// NOLINTNEXTLINE(misc-const-correctness): sigaction prescribes the signature
void on_worker_signal(int number, siginfo_t* details, void* /*context*/) {
  const int earlier_errno = errno;
  const bool is_worker = ::getpid() == worker_process;  // and not a child that it has forked
  if (is_worker && details->si_pid == trainer_process) ::_exit(0);
  if (is_worker && details->si_pid != worker_process) {
    // The kernel sends the signal again, in the parent's name, when that ends.
    ::prctl(PR_SET_PDEATHSIG, number);
    if (trainer_catches(number)) {
      errno = earlier_errno;
      return;
    }
  }
  static_cast<void>(std::signal(number, SIG_DFL));
  static_cast<void>(::raise(number));
}

}  // namespace

void outlive_signals(int trainer, const std::vector<int>& signals) {
  trainer_process = trainer;
  worker_process = ::getpid();
  trainer_status_path.fill('\0');
  ("/proc/" + std::to_string(trainer) + "/status")
      .copy(trainer_status_path.data(), trainer_status_path.size() - 1);
  struct sigaction action{};
  action.sa_sigaction = on_worker_signal;
  action.sa_flags = SA_SIGINFO | SA_RESTART;
  for (const int number : signals) ::sigaction(number, &action, nullptr);
}

}  // namespace shardkeep
