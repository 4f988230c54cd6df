#pragma once

#include <nanobind/nanobind.h>

namespace shardkeep::bindings {

/// Tools in _core.pyi.
void bind_tools(nanobind::module_& module);

}  // namespace shardkeep::bindings
