// Gives an export the keys and shapes that its model's record has for the folder.
#pragma once

#include "tools/convert/export_plan.h"

namespace shardkeep {

/// Replaces the tensors of a plan, which must have a record, with those of the model's folder. New
/// ones become arrays of `manifest`. `dtype` is the one that was asked for, or null.
///
/// A tensor that the record does not fit, as after a rename, stays as it is. That is an error
/// wherever a load would then take it for another layout.
void apply_recorded_layout(ExportPlan& plan, Manifest& manifest, const DType* dtype);

}  // namespace shardkeep
