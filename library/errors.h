// The core's failures as the library's callers see them.
#pragma once

#include "base/error.h"
#include "shardkeep/error.h"

namespace shardkeep {

CheckpointError to_public(const Error& error);

/// Makes the core's messages name the library's options. Every public call begins with it.
void use_library_advice();

}  // namespace shardkeep
