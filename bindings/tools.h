// Binds the tools of core/tools, for the command and for shardkeep.convert().
#pragma once

#include <nanobind/nanobind.h>

namespace shardkeep::bindings {

void bind_tools(nanobind::module_& module);

}  // namespace shardkeep::bindings
