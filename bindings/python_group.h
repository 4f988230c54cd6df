#pragma once

#include <nanobind/nanobind.h>

#include <memory>

#include "communication/group.h"

namespace shardkeep::bindings {

/// A Group on a framework's key-value store, which `peers` (Peers in _core.pyi) adapts.
std::unique_ptr<Group> make_python_group(int rank, int size, nanobind::object peers);

}  // namespace shardkeep::bindings
