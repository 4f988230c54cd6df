// Fuzzes the readers of DeepSpeed, of per-rank files and of Megatron's common state.
// The input chooses one file of a sample checkpoint, and is the pickle that takes the place of that
// file's own.
#include "formats/torch/item_writer.h"
#include "formats/torch/torch_file.h"
#include "samples.h"
#include "support/sample.h"
#include "targets.h"

namespace shardkeep::fuzz {
namespace {

/// A file to change, and the sample that it is in.
struct StackFile {
  const char* sample;
  const char* name;
};

constexpr auto kStackFiles = std::to_array<StackFile>({
    {"zero2", "mp_rank_00_model_states.pt"},
    {"zero2", "bf16_zero_pp_rank_0_mp_rank_00_optim_states.pt"},
    {"zero2", "bf16_zero_pp_rank_1_mp_rank_00_optim_states.pt"},
    {"zero3", "zero_pp_rank_0_mp_rank_00_model_states.pt"},
    {"zero3", "zero_pp_rank_2_mp_rank_00_model_states.pt"},
    {"zero3", "bf16_zero_pp_rank_0_mp_rank_00_optim_states.pt"},
    {"universal", "zero_pp_rank_0_mp_rank_00_model_states.pt"},
    {"universal", "zero/optimizer_state.pt"},
    {"universal", "zero/up.weight/exp_avg.pt"},
    {"per-rank-tp", "model_1.pt"},
    {"per-rank-tp", "optimizer_0.pt"},
    {"per-rank-2.9", "model_world_size_3_rank_2.pt"},
    {"megatron", "common.pt"},
});

/// A file of torch.save with the storages of `original`, another pickle, and right checksums.
std::string with_pickle(const std::string& original, std::string_view pickle) {
  const Zip zip(original);
  std::vector<std::pair<std::string, std::string>> storages;
  for (const auto& [name, entry] : zip.entries()) {
    if (name.starts_with("data/"))
      storages.emplace_back(name.substr(name.find('/') + 1), zip.read(name));
  }
  return frame_value(pickle, storages);
}

void run(std::string_view input) {
  const StackFile& file = kStackFiles.at(take_choice(input, kStackFiles.size()));
  test::MemoryStore store;
  put_stack_sample(store, file.sample);
  store.put(file.name, with_pickle(store.contents(file.name), input));
  test::read_everything(store, kLoadedBytes);
}

std::vector<std::string> seeds() {
  std::vector<std::string> all;
  for (const StackFile& file : kStackFiles) {
    test::MemoryStore store;
    put_stack_sample(store, file.sample);
    all.push_back(with_choice(all.size(), read_torch_pickle(Zip(store.contents(file.name)))));
  }
  return all;
}

}  // namespace

Target stacks_target() { return {.name = "stacks", .run = run, .seeds = seeds, .is_text = false}; }

}  // namespace shardkeep::fuzz
