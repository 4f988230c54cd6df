// Second copies: where each host has a private directory, every data file also goes to another
// host, so that the checkpoint survives the loss of any one. The files travel as they do when a
// load fetches from a peer.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "communication/session.h"
#include "formats/native/data_file.h"
#include "save/file_reuse.h"
#include "store/store.h"
#include "transfer/file_locations.h"

namespace shardkeep {

/// One rank's part in making the second copies.
struct SecondCopyPlan {
  FileLocations locations;
  /// The numbers of the data files that this rank will receive.
  std::vector<int> incoming = {};
  /// For each data file of the save, the CRC-32 that its writer took of all its bytes.
  std::vector<std::uint32_t> crcs = {};
};

/// Collective. Chooses a receiver for each data file. Returns nothing if every rank already sees
/// every file. All files must be durable, and `manifest` must have their sizes. `written` are this
/// rank's files, and `machine` is SaveOptions::machine. Throws FileNotFound if a file is gone.
std::optional<SecondCopyPlan> plan_second_copies(Session& session, Store& store,
                                                 const Manifest& manifest,
                                                 const std::vector<WrittenFile>& written,
                                                 const std::string& machine);

/// Collective. Sends the files that other ranks ask for, and writes the incoming ones durably.
/// Throws unless each copy arrives with the checksum that its writer took. `reuse`, which may be
/// null, provides the stable files that this host has from earlier steps.
void transfer_second_copies(Session& session, Store& store, const Manifest& manifest,
                            const SecondCopyPlan& plan, std::int64_t memory, FileReuse* reuse);

}  // namespace shardkeep
