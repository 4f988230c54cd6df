// A Store on a file system: it orders the syncs, and sees through the caches of mounts.
#pragma once

#include <memory>
#include <string>

#include "base/clock.h"
#include "store/file_system.h"
#include "store/mount.h"

namespace shardkeep {

/// `root` is an absolute path, and need not exist.
std::unique_ptr<Store> make_directory_store(const std::string& root);

/// `files` and `clock` must outlive the result.
std::unique_ptr<Store> make_directory_store(const std::string& root, FileSystem& files, Mount mount,
                                            Clock& clock);

}  // namespace shardkeep
