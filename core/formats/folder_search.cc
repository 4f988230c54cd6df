// A breadth-first search, which keeps only the likeliest folders of each level.
#include "formats/folder_search.h"

#include <algorithm>
#include <array>

#include "base/contains.h"
#include "base/error.h"
#include "base/poll.h"
#include "formats/foreign_run.h"
#include "formats/model_folder.h"
#include "manifest/file_names.h"

namespace shardkeep {
namespace {

using Paths = std::vector<std::string>;

/// Whether the name is one that Orbax, TensorFlow, Megatron, DeepSpeed, Flax or llama.cpp writes.
/// shardkeep reads only some of those.
bool is_other_stacks_file(const std::string& name) {
  constexpr std::array<std::string_view, 5> kNames{"_CHECKPOINT_METADATA", "_METADATA",
                                                   "manifest.ocdbt", "zero_to_fp32.py",
                                                   "latest_checkpointed_iteration.txt"};
  constexpr std::array kSuffixes{".distcp", ".msgpack", ".gguf", ".keras", ".weights.h5"};
  return contains(kNames, name) || number_between(name, "checkpoint_") ||
         name.find(".data-00000-of-") != std::string::npos ||
         std::ranges::any_of(kSuffixes, [&](const char* suffix) { return name.ends_with(suffix); });
}

/// The name in a directory that looks like a checkpoint. "." if the directory is one itself, and ""
/// if there is no such name.
std::string find_checkpoint_name(const Listing& listing) {
  if (listing.has_commit() || !listing.stock_data.empty() || !listing.data_ids.empty()) {
    return ".";
  }
  const auto file = std::ranges::find_if(listing.others, [](const std::string& name) {
    return (is_checkpoint_file(name) && name != "training_args.bin") || is_other_stacks_file(name);
  });
  return file == listing.others.end() ? "" : *file;
}

/// The order of the search: lower for a name that is more likely to be a checkpoint's folder.
int search_order(const std::string& path) {
  const std::string_view name = std::string_view(path).substr(path.rfind('/') + 1);
  const auto has = [&](std::string_view part) { return name.find(part) != std::string::npos; };
  if (has("step") || has("checkpoint") || has("ckpt") || has("iter") || has("epoch")) return 0;
  return has(".") ? 2 : 1;
}

}  // namespace

std::string find_anything_like_checkpoint(
    Store& folder, const std::function<bool(const std::string&)>& is_skipped) {
  Paths level{""};
  for (int depth = 0; depth <= limits::kSearchDepth && !level.empty(); ++depth) {
    std::vector<Listing> listings(level.size());
    for_each_request(folder, level.size(), [&](std::size_t i) {
      PollScope::poll();
      // An entry may be a file, or a folder that this user cannot read. Both count as empty.
      succeeds([&] { listings[i] = Listing::of(folder.list(level[i])); });
    });
    PollScope::poll();
    Paths below;
    for (std::size_t i = 0; i < level.size(); ++i) {
      const std::string prefix = depth == 0 ? "" : level[i] + "/";
      if (const std::string name = find_checkpoint_name(listings[i]); !name.empty()) {
        return folder.path_of(name == "." ? level[i] : prefix + name);
      }
      for (const std::string& name : listings[i].others) {
        if (!name.starts_with('.') && (depth > 0 || !is_skipped(name)))
          below.push_back(prefix + name);
      }
    }
    std::ranges::sort(below, {}, [](const std::string& path) {
      return std::pair(search_order(path), std::string_view(path));
    });
    below.resize(std::min(below.size(), limits::kFoldersForHint));
    level = std::move(below);
  }
  return "";
}

}  // namespace shardkeep
