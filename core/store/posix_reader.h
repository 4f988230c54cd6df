#pragma once

#include <filesystem>
#include <memory>

#include "store/io_mode.h"
#include "store/store.h"

namespace shardkeep {

/// What the page cache has already is read from there in any mode, and stays.
std::unique_ptr<FileReader> make_posix_reader(const std::filesystem::path& path, IoMode mode);

}  // namespace shardkeep
