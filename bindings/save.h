#pragma once

#include <nanobind/nanobind.h>

namespace shardkeep::bindings {

/// Save in _core.pyi, and what a manager needs around it.
void bind_save(nanobind::module_& module);

}  // namespace shardkeep::bindings
