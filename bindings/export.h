// The bindings of a model's export.
#pragma once

#include <nanobind/nanobind.h>

namespace shardkeep::bindings {

/// Adds the class ModelExport, and the function that makes the record of a model.
void bind_export(nanobind::module_& module);

}  // namespace shardkeep::bindings
