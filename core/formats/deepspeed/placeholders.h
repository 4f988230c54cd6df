// A model file of ZeRO stage 3 has an empty tensor in place of each parameter. This keeps those
// from being taken for the weights when such a file is opened by itself.
#pragma once

#include "formats/torch/pickle.h"
#include "manifest/manifest.h"

namespace shardkeep {

/// Whether the object that a file of torch.save holds is such a model file.
bool has_zero3_placeholders(const PickleObject& root);

/// In the manifest of such a file, gives each placeholder a refusal.
void refuse_zero3_placeholders(Manifest& manifest);

}  // namespace shardkeep
