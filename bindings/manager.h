#pragma once

#include <nanobind/nanobind.h>

namespace shardkeep::bindings {

void bind_manager(nanobind::module_& module);

}  // namespace shardkeep::bindings
