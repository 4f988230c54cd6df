// Refuses an export that from_pretrained would fill with random or empty weights.
//
// The checks in this file work without the transformers package; model_fit.h has those that use it.
// They go by the export's own names and shapes, by the config, and by the weights that the config
// was published with (the "reference"), where those are at hand.
#pragma once

#include <string>
#include <vector>

#include "tools/convert/exporters.h"

namespace shardkeep {

/// The way out of most of these errors.
inline constexpr const char* kPassOwnConfig =
    "export the whole model, or pass a folder with the config of this very model, as its "
    "config.save_pretrained writes it";

/// Recognize a weight by its name, which is the same across nearly all of transformers' models.
bool is_output_layer(const std::string& name);
bool is_token_embedding(const std::string& name);
/// Whether this is a buffer that old files store, and that today's models compute anew.
bool is_obsolete_buffer(const std::string& name);

/// The shapes of the weights in a model's folder. Empty unless it has some whose headers can be
/// read.
Shapes read_reference_shapes(Store& folder);

/// Throws if the source is only a part of a model or a placeholder for one, whatever the config.
void require_real_weights(const Export& job, const Shapes& exported);

/// The check for a model that transformers cannot try. Throws if `exported` plainly is not the
/// model of the config, or differs from `reference` in more than its vocabulary and additions
/// outside the layers.
void require_whole_model(const Export& job, const Shapes& exported, const std::string& config,
                         const Shapes& reference);

/// Throws if one of these tensors, which a load would drop, lies in a numbered layer. It warns of
/// the others, such as a value head.
void require_layers_used(const Export& job, const std::vector<std::string>& unused);

/// Throws that the export lacks these weights of `model`. `more` ends the message.
[[noreturn]] void fail_for_missing(const Export& job, const Shapes& exported,
                                   const std::vector<std::string>& missing,
                                   const std::string& model, const std::string& more);
/// Throws that the model expects another shape for the tensor `name`.
[[noreturn]] void fail_for_shape(const Shapes& exported, const std::string& name,
                                 const Dims& expected);

}  // namespace shardkeep
