// The flat names under which DCP's index lists the leaves of a tree.
#pragma once

#include "manifest/manifest.h"

namespace shardkeep {

/// Sets each node's `dcp_name`, and the manifest's `flat_names`.
///
/// A leaf's name is its dotted name, with "#2", "#3" and so on where an earlier leaf has that.
/// Of several versions the lowest rank's takes the name. The others get "@rank3" and the like under
/// a PerRank node, and no name under a Differs node.
///
/// If `rank` is given and has a version, that one takes the name in place of the lowest rank's.
void assign_dcp_names(Manifest& manifest, int rank = kNone);

}  // namespace shardkeep
