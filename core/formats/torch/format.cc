// The row of torch.save. In a directory, its files are found only as a model's weights, by the
// search that the row of safetensors makes for both formats.
#include "formats/format_table.h"
#include "formats/torch/torch_file.h"

namespace shardkeep {

constexpr FormatRow kTorchSaveFormat{
    .format = Format::TorchSave,
    .traits = {.name = "torch",
               .keeps_key_order = true,
               .may_hide_subclasses = true,
               .is_model_weights = true,
               .may_be_one_file = true,
               .unverifiable = "A zip's own headers have no checksum."},
    .recognises_head = is_torch_file,
    .read_header = read_torch_header,
    .build_manifest = [](auto&& headers, int /*rank*/) { return read_torch_files(headers); },
};

}  // namespace shardkeep
