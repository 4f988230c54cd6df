// A small checkpoint with some of everything, and a load that takes all of any checkpoint.
#pragma once

#include <cstdint>
#include <string>

#include "communication/session.h"
#include "state/state.h"
#include "store/store.h"

namespace shardkeep::test {

/// Sharded, replicated, irregular, tied, empty and opaque tensors, values, keys of each kind, and
/// state that differs between ranks. The files are the same every time, and `number` is in the id.
void save_sample(Store& store, int ranks, int number = 1);

/// The tree and all its data as text, which differs if anything that a load returns does. Arrays
/// are skipped once `most_bytes` have been read. Whatever is thrown comes out as it is.
std::string read_everything(Session& session, Store& store, std::int64_t most_bytes = limits::kMiB);
/// The same on a rank that is alone.
std::string read_everything(Store& store, std::int64_t most_bytes = limits::kMiB);

}  // namespace shardkeep::test
