// The bindings of a load.
#pragma once

#include <nanobind/nanobind.h>

namespace shardkeep::bindings {

/// Adds load() and its options, and the class Checkpoint, to the module.
void bind_load(nanobind::module_& module);

}  // namespace shardkeep::bindings
