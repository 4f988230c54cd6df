// The tools' results as dicts and lists, in the form that docs/command.md gives for --json.
#pragma once

#include "conversions.h"
#include "tools/convert/convert.h"
#include "tools/diff.h"
#include "tools/doctor.h"
#include "tools/gc.h"
#include "tools/inspect.h"
#include "tools/repair.h"
#include "tools/run_steps.h"
#include "tools/verify.h"

namespace shardkeep::bindings {

nb::object report(const Inspection& found);
nb::object report(const RunListing& run);
nb::object report(const Verification& found);
nb::object report(const Comparison& found);
nb::object report(const Conversion& done);
nb::object report(const std::vector<Leftover>& leftovers);
nb::object report(const Repair& done);
nb::object report(const std::vector<Finding>& findings);

}  // namespace shardkeep::bindings
