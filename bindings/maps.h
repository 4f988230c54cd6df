// The bindings of layout maps.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/function.h>

#include "load/checkpoint.h"

namespace shardkeep::bindings {

/// Adds the class MappedTensor to the module.
void bind_maps(const nanobind::module_& module);

/// Adds the methods with which a front end maps an open checkpoint.
void bind_checkpoint_maps(nanobind::class_<Checkpoint>& checkpoint);

}  // namespace shardkeep::bindings
