// Checks that files of one name on several hosts are the same. Only formats that reuse their file
// names need this, since a host may have kept a file of an earlier save.
#pragma once

#include <string>

#include "base/fingerprint.h"
#include "transfer/file_locations.h"

namespace shardkeep {

/// A digest of a file's size and a few of its blocks. Two samples can show that files differ, but
/// never that they are equal. Empty if there is no such file.
std::string sample_file(Store& store, const std::string& name);

/// The fingerprint of every byte of a file. `on_progress` is called after each read.
Fingerprint fingerprint_file(
    Store& store, const std::string& name, const std::function<void()>& on_progress = [] {});

/// Throws for two ranks that see different things under one name, which may be empty.
[[noreturn]] void fail_for_different_files(const std::string& name, int one_rank, int another_rank);

/// Collective. Throws if a data file that several hosts have is not the same on all. Copies on the
/// hosts' own disks are compared in every byte. On a network file system or a bucket, hosts see one
/// file, and a sample serves only to notice that they have mounted different things.
void require_same_files(Session& session, Store& store, const Manifest& manifest,
                        const FileLocations& locations, bool is_leader);

}  // namespace shardkeep
