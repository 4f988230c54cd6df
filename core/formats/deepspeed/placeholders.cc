// Recognises the placeholders by their shape, which is not that of their parameters.
#include "formats/deepspeed/placeholders.h"

#include <algorithm>
#include <unordered_set>

#include "formats/torch/torch_tensor.h"

namespace shardkeep {

bool has_zero3_placeholders(const PickleObject& root) {
  const PickleObject* module = root.find_item("module");
  const PickleObject* groups = root.find_item("param_shapes");
  if (module == nullptr || groups == nullptr || root.find_item("ds_version") == nullptr)
    return false;
  std::unordered_set<std::string_view> empty;
  for (const auto& [name, value] : module->pairs) {
    const auto tensor = TorchTensor::of(*value);
    if (tensor && tensor->shape == Dims{0}) empty.insert(name->text);
  }
  return !groups->items.empty() &&
         std::ranges::any_of(groups->item(0).pairs, [&](const PickleObject::Pair& parameter) {
           return empty.contains(parameter.first->text) && parameter.second->integers() != Dims{0};
         });
}

void refuse_zero3_placeholders(Manifest& manifest) {
  for (const Node& node : manifest.nodes) {
    if (node.kind != NodeKind::Tensor || node.parent == kNone) continue;
    const Node& parent = manifest.nodes[node.parent];
    if (parent.parent != 0 || parent.key.text != "module" ||
        manifest.layout_of(node.array).shape != Dims{0}) {
      continue;
    }
    manifest.arrays[node.array].refusal =
        "is only a placeholder, because DeepSpeed's ZeRO stage 3 spreads the weights over all "
        "files; pass the directory that this file lies in, which has them under 'model'";
  }
}

}  // namespace shardkeep
