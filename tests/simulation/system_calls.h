// The linker sends the core's open, fstat, write, fsync and close here. So the code that makes a
// file durable is the real one, down to the system call.
#pragma once

#include "host_files.h"

namespace shardkeep::simulation {

/// The next open(), and all calls with its descriptor, go to `files`.
void divert_next_open(HostFiles& files);

}  // namespace shardkeep::simulation
