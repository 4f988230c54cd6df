// Saving and loading sharded tensors. All ranks of a group make each call together, with the same
// path: a directory that they share, or one that each host has for itself. A call blocks, and uses
// its arguments only until it returns. It throws CheckpointError on all ranks, or on none.
#pragma once

#include <chrono>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "shardkeep/error.h"
#include "shardkeep/rank.h"
#include "shardkeep/tensor.h"

namespace shardkeep {

/// The options of a call.
struct Options {
  /// The time limit for the whole call.
  std::chrono::milliseconds timeout = std::chrono::minutes(30);
  /// The bytes of memory that a rank may use for buffers.
  std::int64_t memory = std::int64_t{512} << 20;
  /// Whether a load may convert to the dtypes that it is given.
  bool cast = false;
  /// Where replicas differed when they were saved, a load on the same layout gives each rank its
  /// own. On another layout it gives this rank's. Without it, tensors of up to 1 MiB take the
  /// lowest rank's, and larger ones fail the load.
  std::optional<int> from_rank = {};
};

/// What a call that has succeeded returns.
struct Report {
  /// The bytes that all ranks together have written or read.
  std::int64_t bytes = 0;
  /// What was doubtful but did no harm. The library itself prints nothing.
  std::vector<std::string> warnings = {};
  /// The bytes that a load of another program's checkpoint has read and could not verify.
  std::int64_t unverified_bytes = 0;
};

/// Replaces any checkpoint at `path` in one step. When it returns, the new one is whole and
/// durable. If it throws, or the process dies, `path` holds the old one or the new one.
///
/// The shards of all ranks must cover each tensor, and two of them are either the same box or
/// apart. Ranks may name different tensors. No element may change during the call.
SHARDKEEP_API Report save(const std::filesystem::path& path, const Tensors& tensors,
                          const Rank& rank = {}, const Options& options = {});

/// Fills the shards, which may be any boxes of any of the saved tensors, and checks every byte that
/// has a checksum. `path` may also be a checkpoint of stock DCP, torch.save or safetensors,
/// or the root of a run, which stands for its latest step. If the run deletes that step
/// meanwhile, the load chooses again.
///
/// A wrong name, shape or dtype, or a missing file, is found before any memory changes. After any
/// other failure the shards' contents are undefined.
SHARDKEEP_API Report load(const std::filesystem::path& path, const Tensors& into,
                          const Rank& rank = {}, const Options& options = {});

/// The saved tensors, with their dtypes and shapes and no shards. Python's other values are left
/// out.
SHARDKEEP_API Tensors list(const std::filesystem::path& path, const Rank& rank = {},
                           const Options& options = {});

}  // namespace shardkeep
