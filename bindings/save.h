// The bindings of a save: _core.Save, its options and its result.
#pragma once

#include <nanobind/nanobind.h>

#include "save/save.h"

namespace shardkeep::bindings {

/// Returns the Save within a _core.Save, for a manager to finish. The Python object owns it.
Save& save_in(nanobind::handle object);

void bind_save(nanobind::module_& module);

}  // namespace shardkeep::bindings
