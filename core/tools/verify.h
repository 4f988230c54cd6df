// `shardkeep verify`: checks every stored byte, and that every tensor is whole.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "tools/context.h"

namespace shardkeep {

/// What is wrong with a checkpoint, and how much of it could be checked.
struct Verification {
  struct Problem {
    enum class Kind : std::uint8_t { Damaged, Missing, Gap, Overlap, NotFinite };

    Kind kind = Kind::Damaged;
    std::string what;
    // The key, the elements and the file that are affected, as far as they are known:
    std::optional<std::string> key = {};
    std::optional<Box> where = {};
    std::string file = {};
  };

  /// Nothing if the checkpoint cannot even be opened.
  std::optional<Format> format;
  int keys = 0;
  int files = 0;
  std::int64_t checked_bytes = 0;
  std::int64_t unchecked_bytes = 0;
  std::vector<Problem> problems;
  /// The other checkpoints in the folder, such as a Trainer's optimizer.pt, which were checked too.
  std::vector<std::string> also_checked = {};
  /// What the problems point to, and what can be done.
  std::vector<std::string> advice;
  /// What the format gives no means to check.
  std::vector<std::string> unverifiable;
};

struct VerifyOptions {
  /// Whether NaN and Inf are problems.
  bool requires_finite = false;
  /// Whether the path may be one file of a numbered set.
  bool may_be_partial = false;
};

/// Checks every checkpoint at the path and in the folders below it, and every copy of each file.
/// Damage is returned as problems. It throws only if there is no checkpoint, or no access to it.
Verification verify(const ToolContext& context, const Stores& host_dirs, bool requires_finite);

/// Like verify(), for just the checkpoint that a load would take. The names of its data files are
/// appended to `files`.
Verification verify_one(const ToolContext& context, const Stores& host_dirs,
                        const VerifyOptions& options, std::vector<std::string>& files);

/// Whether a failure to open a checkpoint means that there is one, with wrong or missing files.
bool is_broken_checkpoint(const Error& error);

}  // namespace shardkeep
