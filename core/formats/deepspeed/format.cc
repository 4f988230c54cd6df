// The row of DeepSpeed: ZeRO stages 0 to 3, and universal checkpoints.
#include "formats/deepspeed/file_names.h"
#include "formats/deepspeed/reader.h"
#include "formats/torch/torch_file.h"

namespace shardkeep {
namespace {

// NOLINTNEXTLINE(misc-const-correctness): the row fixes the types
std::string read_deepspeed_header(Store& store, const std::string& name, FileReader& file) {
  // The optimizer's count of steps tells files of different saves apart.
  const bool has_step = name.ends_with("_optim_states.pt") || name.ends_with("/step.pt");
  return about_file(name, store.path_of(name),
                    [&] { return read_torch_file_header(file, /*with_numbers=*/has_step); });
}

}  // namespace

constexpr FormatRow kDeepSpeedFormat{
    .format = Format::DeepSpeed,
    .traits = {.name = "deepspeed",
               .keeps_key_order = true,
               .may_hide_subclasses = true,
               .unverifiable = "Only the counts of steps tie DeepSpeed's files to one save: a file "
                               "of another run at the same step goes unnoticed."},
    .discover = discover_deepspeed,
    .find_steps = find_deepspeed_steps,
    .recognises_directory = is_deepspeed_directory,
    .read_discovered = read_deepspeed_header,
    .build_manifest = [](auto&& headers, int /*rank*/) { return read_deepspeed(headers); },
};

}  // namespace shardkeep
