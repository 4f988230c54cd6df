// Decides, from a trial load with transformers, whether an export is a whole model of its config.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "tools/convert/model_config.h"

namespace shardkeep {

/// Throws unless from_pretrained would fill every weight of the model and drop no part of its
/// layers. It first makes `config` name the right class, size of vocabulary and ties, and adds the
/// fields that it changes to `changed`.
///
/// Returns the fit of the final config. If transformers cannot tell, it returns nothing, and
/// puts the reason in the result of the job.
std::optional<ModelFit> fit_model(const Export& job, const std::vector<NamedArray>& tensors,
                                  const Shapes& reference, std::string& config,
                                  std::vector<std::string>& changed);

}  // namespace shardkeep
