// A Store on a file system: a local disk, NFS, or a bucket that is mounted through FUSE.
#pragma once

#include <memory>
#include <string>

#include "base/clock.h"
#include "store/file_system.h"
#include "store/mount.h"

namespace shardkeep {

/// The store for `root`, an absolute path that need not exist. It finds out what mount that is on,
/// and reads SHARDKEEP_IO (see io_mode.h).
std::unique_ptr<Store> make_directory_store(const std::string& root);

/// The same on a given file system, such as a simulated one. `files` and `clock` must outlive it.
std::unique_ptr<Store> make_directory_store(const std::string& root, FileSystem& files, Mount mount,
                                            Clock& clock);

}  // namespace shardkeep
