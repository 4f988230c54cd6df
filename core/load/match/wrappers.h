// Wrappers are modules that hold a model, or a part of it, and add a word to its names:
// torch.compile, DDP, FSDP1 and activation checkpointing. Matching looks through them. Pure.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace shardkeep {

/// The dotted name without the words that wrappers add.
std::string without_wrappers(std::string_view name);

/// The names of one model's tensors as the bare model has them. "module" counts as DDP's only where
/// it begins them all.
std::vector<std::string> unwrap_model(const std::vector<std::string>& names);

/// For each wanted name, the position of the saved name that stands for the same thing, or kNone.
/// The names on either side are distinct, and no saved one is given out twice.
///
/// DDP's word is "module", which a model may also use for a layer of its own. Names that differ in
/// nothing else are paired only if that leaves no doubt.
std::vector<int> pair_names(const std::vector<std::string_view>& wanted,
                            const std::vector<std::string_view>& saved);

}  // namespace shardkeep
