// Writing a file of the machine's own file system.
#pragma once

#include <filesystem>
#include <memory>

#include "store/io_mode.h"
#include "store/store.h"

namespace shardkeep {

/// Creates a file, with `flags` added to O_WRONLY and O_CREAT. Unless the mode is Plain, a large
/// file leaves little of itself in the page cache at any time, and nothing at the end.
std::unique_ptr<FileWriter> make_posix_writer(const std::filesystem::path& path, int flags,
                                              const FilePlan& plan, IoMode mode);

}  // namespace shardkeep
