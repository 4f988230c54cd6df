#pragma once

#include <cstdint>
#include <functional>
#include <sstream>
#include <stdexcept>
#include <string>
#include <vector>

namespace shardkeep {

/// Callers branch on these; everything else about a failure is in its message.
enum class Cause : std::uint8_t {
  Other,
  NotFound,
  AlreadyExists,
  NotADirectory,
  Damaged,
  TimedOut,
  Stale,        // the file was replaced or removed after it was looked up
  Unsupported,  // by this file system
  Transient,
  Unreachable,
  Unfinished,     // a save has begun there, but none has committed
  NoCheckpoint,   // the path holds none, or not the step that was asked for
  NotDownloaded,  // a Git LFS pointer stands in for the file
  StepDeleted,    // the step that a run's root stood for, while it was being read
};

/// Every failure that the core reports. The message names the cause and the way out.
class Error : public std::runtime_error {
 public:
  explicit Error(const std::string& message, Cause cause = Cause::Other)
      : std::runtime_error(message), cause_(cause) {}

  [[nodiscard]] Cause cause() const { return cause_; }

 private:
  Cause cause_;
};

template <typename... Parts>
std::string concat(const Parts&... parts) {
  std::ostringstream out;
  out.imbue(std::locale::classic());
  (out << ... << parts);
  return out.str();
}

template <typename... Parts>
[[noreturn]] void fail(const Parts&... parts) {
  throw Error(concat(parts...));
}

template <typename... Parts>
[[noreturn]] void fail_damaged(const Parts&... parts) {
  throw Error(concat(parts...), Cause::Damaged);
}

/// For a step whose failure must not replace the caller's own result.
bool succeeds(const std::function<void()>& step);

inline std::string in_quotes(const std::string& text) { return "'" + text + "'"; }

/// "a, b, c and 7 more": keeps a message short however large the job is.
std::string short_list(const std::vector<std::string>& items);

/// "rank 3" or "ranks 1, 2".
std::string name_ranks(const std::vector<int>& ranks);

}  // namespace shardkeep
