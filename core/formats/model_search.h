// Finds the weights in a model's folder, which are safetensors or torch.save files.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "formats/format_table.h"

namespace shardkeep {

/// The files that transformers would take for the model. Other safetensors files are taken only if
/// nothing else could be meant. Returns nothing if the folder has no candidate at all.
std::optional<Discovery> find_model_weights(Store& store, const Listing& listing);

/// All safetensors files in the directory, which is what DCP's Hugging Face reader takes.
Discovery discover_all_safetensors(const Listing& listing);

/// The answer for a directory with a save that never finished. If a model's weights lie there too,
/// `message` goes on to say how to load those.
Discovery unfinished_save(Store& store, const Listing& listing, std::string message);

/// Reads an index such as model.safetensors.index.json, and returns the files that it names.
std::vector<std::string> files_in_index(Store& store, const std::string& name);

/// The number of files in a set such as model-00002-of-00005.safetensors. 1 for any other name.
std::size_t size_of_set(const std::string& name);

/// For each numbered set of which `names` has too few files, a sentence that says so.
std::vector<std::string> describe_partial_sets(const std::vector<std::string>& names);

}  // namespace shardkeep
