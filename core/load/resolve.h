// Makes the ranks agree on the one checkpoint at a path, and on who can open which of its files.
#pragma once

#include <cstdint>
#include <memory>

#include "communication/session.h"
#include "manifest/manifest.h"
#include "store/store.h"
#include "transfer/file_locations.h"

namespace shardkeep {

/// Which checkpoint to take from a directory that holds two: where stock DCP saved after shardkeep
/// did, or where a model's weights lie beside what either saved.
enum class Prefer : std::uint8_t {
  Neither,  // two checkpoints are an error
  Native,
  Stock,
  Safetensors,  // all such files in the directory, whatever else is there
  Checkpoint,   // not the model's weights; both shardkeep's and stock's are still an error
};

/// The checkpoint that the ranks have agreed on. A Checkpoint is made from it.
struct ResolvedCheckpoint {
  /// For a foreign checkpoint, the manifest is built from its headers.
  Manifest manifest;
  FileLocations locations;
  /// Whether the directory holds both a checkpoint of shardkeep's and a later one of stock DCP's.
  bool has_second_checkpoint = false;
  /// Whether the directory holds a run's steps, and no checkpoint itself. Then nothing else is set.
  bool is_run = false;
  /// The directory of the step, if the path was a run's root. resolve_path() sets it.
  std::shared_ptr<Store> step_directory = nullptr;
};

/// Collective. Finds the checkpoint at the root of `store`. Of shardkeep's own, that is the highest
/// valid manifest that any host sees. Throws if there is no checkpoint, if the last one committed
/// cannot be read, or if there are two and `prefer` does not choose. Only with `may_be_run` can the
/// result be a run's root.
ResolvedCheckpoint resolve_checkpoint(Session& session, Store& store,
                                      Prefer prefer = Prefer::Neither, bool may_be_run = false);

}  // namespace shardkeep
