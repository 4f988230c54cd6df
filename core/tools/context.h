// What all the tools behind the shardkeep command share.
//
// A tool is one function, such as inspect() or verify(), that takes a ToolContext and returns a
// struct of results, which reports.h turns into JSON. The session has one rank, except for the
// doctor's.
//
// Only convert() has a second front end, so it takes the spelling of its options from its caller.
// The messages of the other tools name the command's flags.
#pragma once

#include <atomic>
#include <cstdint>
#include <vector>

#include "load/resolve.h"

namespace shardkeep {

/// How far a tool has got, in bytes. Another thread reads this while the tool runs.
struct Progress {
  std::atomic<std::int64_t> done = 0;
  std::atomic<std::int64_t> total = 0;
};

/// The session that a tool runs in, and the options that every tool takes.
struct ToolContext {
  Session* session;
  Progress* progress;
  /// The most bytes that all buffers together may take.
  std::int64_t memory = limits::kToolMemory;
  /// Which checkpoint to take where a directory holds two kinds.
  Prefer prefer = Prefer::Neither;
};

/// One checkpoint: a single store, or the private directory of each host that saved it.
using Stores = std::vector<Store*>;

}  // namespace shardkeep
