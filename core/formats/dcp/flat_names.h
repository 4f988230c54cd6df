#pragma once

#include "manifest/manifest.h"

namespace shardkeep {

/// Sets each node's `dcp_name`, and `flat_names`.
///
/// A leaf's name is its dotted name, with "#2", "#3" and so on where an earlier leaf has that.
/// Of several versions the lowest rank's takes the name. The others get "@rank3" and the like if
/// they were declared, and no name if they were not.
///
/// With a `rank`, that one's version takes the place of the lowest rank's, where it has one.
void assign_dcp_names(Manifest& manifest, int rank = kNone);

}  // namespace shardkeep
