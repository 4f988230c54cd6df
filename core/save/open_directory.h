// What a new checkpoint does in its directory before any of its data is written.
#pragma once

#include <string>
#include <vector>

#include "communication/session.h"
#include "manifest/manifest.h"
#include "save/commit.h"
#include "store/store.h"

namespace shardkeep {

/// Only rank 0's `proposed_id` and `copies` count.
struct OpenOptions {
  /// The id that the checkpoint takes, unless its directory holds one as high. It then takes a
  /// higher one.
  std::string proposed_id = {};
  int copies = 1;
  /// Whether to warn if the directory also holds a model's weights.
  bool warns_of_model = false;
};

/// Collective. Creates the directory, chooses the save id, opens the manifest's draft, and clears
/// away what killed saves have left. Sets the manifest's `id`, `replaces` and `copies`, and all
/// of `commit` but its text and its .metadata.
///
/// Returns the store to write the checkpoint through, which lasts as long as the session. It keeps
/// the new files from whoever may not read the checkpoint that they replace.
[[nodiscard]] Store& open_directory(Session& session, Store& store, const OpenOptions& options,
                                    Manifest& manifest, Commit& commit);

/// Has the session delete these data files of save `id`, and its draft, if the call fails while no
/// commit is possible. `store` must outlive the session.
void discard_on_failure(Session& session, Store& store, const std::string& id,
                        std::vector<int> files);

}  // namespace shardkeep
