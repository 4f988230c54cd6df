// A Group that Python implements.
#pragma once

#include <nanobind/nanobind.h>

#include <memory>

#include "communication/group.h"

namespace shardkeep::bindings {

/// A Group on a framework's key-value store. `peers` is a Peers of
/// shardkeep/_communication/peers.py.
std::unique_ptr<Group> make_python_group(int rank, int size, nanobind::object peers,
                                         nanobind::object combiner);

}  // namespace shardkeep::bindings
