// The tools behind the shardkeep command. Each runs within a session of one rank, but for doctor.
#pragma once

#include <atomic>
#include <cstdint>
#include <vector>

#include "load/resolve.h"

namespace shardkeep {

/// In bytes. Another thread reads it while a tool runs.
struct Progress {
  std::atomic<std::int64_t> done = 0;
  std::atomic<std::int64_t> total = 0;
};

struct ToolContext {
  Session* session;
  Progress* progress;
  /// For all buffers together.
  std::int64_t memory = limits::kToolMemory;
  Prefer prefer = Prefer::Neither;
};

/// One checkpoint: a single store, or the directories of several hosts.
using Stores = std::vector<Store*>;

}  // namespace shardkeep
