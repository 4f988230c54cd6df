// Groups and sessions, for Python.
#pragma once

#include <nanobind/nanobind.h>

namespace shardkeep::bindings {

void bind_session(const nanobind::module_& module);

}  // namespace shardkeep::bindings
