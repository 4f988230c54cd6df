#pragma once

#include <nanobind/nanobind.h>

namespace shardkeep::bindings {

/// Store in _core.pyi, on a directory or on a Python client of an object store.
void bind_store(const nanobind::module_& module);

}  // namespace shardkeep::bindings
