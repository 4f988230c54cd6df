// On directories that are private to each host, every data file also goes to another host.
#pragma once

#include <functional>
#include <vector>

#include "engine/save_options.h"
#include "group/session.h"
#include "store/store.h"

namespace shardkeep {

/// Collective, once all data files are durable. `before_writing` is told the files that this rank
/// will receive. Returns false if there was none to copy, as all ranks see them all.
bool make_second_copies(Session& session, Store& store, const Manifest& manifest,
                        const SaveOptions& options,
                        const std::function<void(const std::vector<int>&)>& before_writing);

}  // namespace shardkeep
