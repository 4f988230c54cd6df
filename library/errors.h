// The core's failures as the library's callers see them.
#pragma once

#include "base/error.h"
#include "shardkeep/error.h"

namespace shardkeep {

/// The exception to throw for a failure of the core, with the kind in place of the code.
CheckpointError to_public(const Error& error);

/// Makes the core's messages name the library's options. Every public call begins with it.
void use_library_advice();

}  // namespace shardkeep
