// Reading a file of the machine's own file system.
#pragma once

#include <filesystem>
#include <memory>

#include "store/io_mode.h"
#include "store/store.h"

namespace shardkeep {

/// Opens a file to be read in the given mode. Whatever the page cache holds already is read from
/// there in any mode, and stays there.
std::unique_ptr<FileReader> make_posix_reader(const std::filesystem::path& path, IoMode mode);

}  // namespace shardkeep
