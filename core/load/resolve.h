// The first step of a load: the ranks agree on one checkpoint, and learn who can open its files.
#pragma once

#include <cstdint>

#include "communication/session.h"
#include "manifest/manifest.h"
#include "store/store.h"
#include "transfer/file_locations.h"

namespace shardkeep {

/// Which checkpoint to take from a directory that holds two: where stock DCP saved after shardkeep
/// did, or where a model's weights lie beside what either saved.
enum class Prefer : std::uint8_t {
  Neither,  // that is an error
  Native,
  Stock,
  Safetensors,  // all such files in the directory, whatever else is there
  Checkpoint,   // not the model's weights; between the other two it is still an error
};

struct ResolvedCheckpoint {
  Manifest manifest;
  FileLocations locations;
  /// Whether there were two to choose from.
  bool has_second_checkpoint = false;
  /// Whether the directory holds a run's steps, and no checkpoint itself. Then nothing else is set.
  bool is_run = false;
  /// Where the checkpoint lies, if that is a step of the run that was asked for.
  std::shared_ptr<Store> step_directory = nullptr;
};

/// Collective. Throws if there is no checkpoint, or the last one committed cannot be read.
/// Only with `may_be_run` can the result be a run's root.
ResolvedCheckpoint resolve_checkpoint(Session& session, Store& store,
                                      Prefer prefer = Prefer::Neither, bool may_be_run = false);

}  // namespace shardkeep
