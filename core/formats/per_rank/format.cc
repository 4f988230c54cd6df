// The row of per-rank files: each rank has given torch.save a state dict of DTensors. verl and
// torch-checkpointing write these.
#include "formats/per_rank/file_names.h"
#include "formats/per_rank/reader.h"
#include "formats/torch/torch_file.h"

namespace shardkeep {

constexpr FormatRow kPerRankFilesFormat{
    .format = Format::PerRankFiles,
    .traits = {.name = "per-rank",
               .keeps_key_order = true,
               .unverifiable = "A rank's file of weights records no step, so one of another save "
                               "goes unnoticed unless other ranks have replicas of its shards."},
    .discover = discover_rank_files,
    .find_steps = find_verl_steps,
    .recognises_directory = is_verl_directory,
    .read_discovered =
        [](Store& store, const std::string& name, FileReader& file) {
          return about_file(name, store.path_of(name),
                            [&] { return read_torch_file_header(file, /*with_numbers=*/false); });
        },
    .build_manifest = [](auto&& headers, int /*rank*/) { return read_rank_files(headers); },
};

}  // namespace shardkeep
