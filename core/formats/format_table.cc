#include "formats/format_table.h"

#include <array>

namespace shardkeep {

const FormatTraits& traits_of(Format format) {
  static constexpr std::array kTraits{
      FormatTraits{.name = "shardkeep",
                   .has_unique_file_names = true,
                   .has_file_indexes = true,
                   .has_whole_tensors = true,
                   .records_holders = true,
                   .keeps_container_kinds = true,
                   .keeps_key_order = true},
      FormatTraits{.name = "dcp",
                   .drops_empty_mappings = true,
                   .may_hide_subclasses = true,
                   .may_have_longer_files = true,
                   .has_files_beside_index = true},
      FormatTraits{.name = "torch",
                   .keeps_key_order = true,
                   .may_hide_subclasses = true,
                   .is_model_weights = true},
      FormatTraits{.name = "safetensors", .is_model_weights = true},
  };
  return kTraits.at(static_cast<std::size_t>(format));
}

}  // namespace shardkeep
