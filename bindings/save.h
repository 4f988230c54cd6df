#pragma once

#include <nanobind/nanobind.h>

#include "save/save.h"

namespace shardkeep::bindings {

/// Save in _core.pyi, and what a manager needs around it.
/// The Save within a _core.Save.
Save& save_in(nanobind::handle object);

void bind_save(nanobind::module_& module);

}  // namespace shardkeep::bindings
