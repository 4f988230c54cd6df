// Layout maps: a checkpoint's tensors under other names and in other shapes, with no data moved.
//
// A map takes the tensors that mappable_tensors() lists, and returns those that the checkpoint is
// to show. apply_layout_map() then changes the manifest in memory: each new tensor gets an array
// that has no pieces, and is `mapped` from stored ones. Matching and the tools treat it as any
// other array, and only Checkpoint::read() knows the difference.
//
// Everything in load/map/ is pure. Its other parts are:
//
//   tree_editor    the changes to the manifest
//   moments        an optimizer's moments follow their weights through a map
//   quantized      finds quantized weights, and dequantizes them
//   result_checks  refuses a match that would lose scales, or leave elements unset
//   mapped_reads   turns a read of a mapped tensor into reads of stored ones
#pragma once

#include <functional>
#include <utility>
#include <vector>

#include "manifest/manifest.h"

namespace shardkeep {

/// A layout map. It must return the same on all ranks.
using LayoutMap = std::function<NamedTensors(NamedTensors)>;

/// Tells, for each pair of arrays, whether the two have the same contents.
using ArrayComparer = std::function<std::vector<bool>(const std::vector<std::pair<int, int>>&)>;

/// For each node, the optimizer that it lies in, or kNone.
std::vector<int> find_optimizers(const std::vector<Node>& nodes);

/// The tensors that a map may use. That is all but an optimizer's, those that differed between
/// ranks, and those that cannot be read or told apart by name.
NamedTensors mappable_tensors(const Manifest& manifest);

/// Puts `outputs` in the place of the mappable tensors. A new tensor is left out of the load if a
/// selection has left out any that it is made from. Throws ErrorCode::Usage, with the key, if one
/// has a gap or an overlap.
///
/// Moments follow their weights only if `compare` is set. It is called once, and may be collective.
void apply_layout_map(Manifest& manifest, const NamedTensors& outputs,
                      const ArrayComparer& compare = {});

}  // namespace shardkeep
