// The kinds of failure, which the C++ library and the Python package share.
#pragma once

#include <cstdint>

namespace shardkeep {

/// The kinds of failure that a program can tell apart. Python has an exception class for each.
enum class ErrorKind : std::uint8_t {
  /// None of the others: an exception from the caller's own code, or a fault of shardkeep's.
  Other,
  /// There is no checkpoint at the path, or no such step in the run.
  NotFound,
  /// There is a checkpoint, but some of its bytes or files are wrong or missing.
  Damaged,
  /// The state does not fit the checkpoint, or the ranks disagree with each other.
  Mismatch,
  /// The deadline has passed, or a rank did not come.
  TimedOut,
  /// The file system or the bucket has failed, or has refused a request.
  Storage,
  /// Another job, or files that the call may not replace, are in the way.
  Conflict,
  /// Loading would run code from the checkpoint that the caller has not allowed.
  Untrusted,
  /// A format, dtype or object is one that shardkeep cannot handle, or is past a limit.
  Unsupported,
  /// An argument is wrong, or the call is not allowed at this point.
  Usage,
};

}  // namespace shardkeep
