#pragma once

#include <nanobind/nanobind.h>

namespace shardkeep::bindings {

/// Checkpoint in _core.pyi, and its options.
void bind_load(nanobind::module_& module);

}  // namespace shardkeep::bindings
