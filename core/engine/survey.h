// The first step of a load: the ranks agree on one checkpoint, and learn who can open its files.
#pragma once

#include <cstdint>

#include "engine/availability.h"
#include "format/manifest.h"
#include "group/session.h"
#include "store/store.h"

namespace shardkeep {

/// Which checkpoint to take from a directory where stock DCP saved after shardkeep did.
enum class Prefer : std::uint8_t {
  Neither,  // that is an error
  Own,
  Stock,
  Safetensors,  // all such files in the directory, whatever else is there
};

struct Survey {
  Manifest manifest;
  Availability availability;
  /// Whether there were two to choose from.
  bool has_rival = false;
};

/// Collective. Throws if there is no checkpoint, or the last one committed cannot be read.
Survey survey(Session& session, Store& store, Prefer prefer = Prefer::Neither);

}  // namespace shardkeep
