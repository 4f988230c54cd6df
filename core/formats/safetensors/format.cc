// The row of safetensors.
#include "formats/format_table.h"
#include "formats/model_search.h"
#include "formats/safetensors/safetensors.h"

namespace shardkeep {

constexpr FormatRow kSafetensorsFormat{
    .format = Format::Safetensors,
    .traits = {.name = "safetensors", .is_model_weights = true, .may_be_one_file = true},
    .discover = find_model_weights,
    .recognises_head = is_safetensors_file,
    .read_header = [](FileReader& file,
                      std::string_view /*head*/) { return read_safetensors_header(file); },
    .build_manifest = [](auto&& headers, int /*rank*/) { return read_safetensors(headers); },
};

}  // namespace shardkeep
