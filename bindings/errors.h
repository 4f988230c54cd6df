// The core's errors and advice, for Python.
#pragma once

#include <nanobind/nanobind.h>

#include "base/error.h"

namespace shardkeep::bindings {

/// An error's message and details, from which shardkeep/_errors.py makes the exception to raise.
using Failure = std::pair<nanobind::str, ErrorDetails>;
Failure to_failure(const Error& error);

void bind_errors(nanobind::module_& module);

}  // namespace shardkeep::bindings
