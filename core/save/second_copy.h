// On directories that are private to each host, every data file also goes to another host.
#pragma once

#include <functional>
#include <vector>

#include "save/save_options.h"
#include "formats/native/data_file.h"
#include "communication/session.h"
#include "store/store.h"

namespace shardkeep {

/// Collective, once all data files are durable. `written` are this rank's. `before_writing` is told
/// the files that this rank will receive. Throws unless each copy arrives with the checksum that
/// its writer computed. Returns false if there was none to copy, as all ranks see them all.
bool make_second_copies(Session& session, Store& store, const Manifest& manifest,
                        const std::vector<WrittenFile>& written, const SaveOptions& options,
                        const std::function<void(const std::vector<int>&)>& before_writing);

}  // namespace shardkeep
