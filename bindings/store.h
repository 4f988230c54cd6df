// Stores, for Python.
#pragma once

#include <nanobind/nanobind.h>

namespace shardkeep::bindings {

/// Binds Store, which is either a directory or a URL that a Python client reaches.
void bind_store(const nanobind::module_& module);

}  // namespace shardkeep::bindings
