#pragma once

#include <memory>
#include <string>

#include "store/store.h"

namespace shardkeep {

/// A Store on a local or mounted file system. `root` is an absolute path, and need not exist.
std::unique_ptr<Store> make_posix_store(const std::string& root);

}  // namespace shardkeep
