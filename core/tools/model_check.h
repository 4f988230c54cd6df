// Refusing an export that from_pretrained would fill with random or empty weights.
//
// shardkeep keeps no table of architectures. It goes by the export's own names and shapes, by the
// config, and by the weights that the config was published with, where those are at hand.
#pragma once

#include <map>
#include <string>

#include "tools/exporters.h"

namespace shardkeep {

/// The shape of each tensor, by its name.
using Shapes = std::map<std::string, Dims>;

/// By their names, which are the same across nearly all of transformers' models.
bool is_output_layer(const std::string& name);
bool is_token_embedding(const std::string& name);

/// Empty unless the folder has weights whose headers can be read.
Shapes read_reference_shapes(Store& folder);

/// Throws if the source is only a part of a model or a stand-in for one, whatever the config.
void require_real_weights(const Export& job, const Shapes& exported);

/// Throws if `exported` is not the model that the config and its `reference` weights describe. It
/// may have another vocabulary, another head, and layers that transformers stores in another form.
void require_whole_model(const Export& job, const Shapes& exported, const std::string& config,
                         const Shapes& reference);

/// Among `reference`, the tensor that from_pretrained takes `name` for; null if there is none.
const Dims* find_counterpart(const Shapes& reference, const std::string& name);

}  // namespace shardkeep
