// Tells the files of ranks from other numbered files, such as those of epochs.
#include "formats/per_rank/file_names.h"

#include <algorithm>
#include <map>

#include "base/contains.h"
#include "formats/foreign_run.h"
#include "formats/model_folder.h"
#include "formats/torch/dtensor.h"
#include "formats/torch/torch_file.h"

namespace shardkeep {
namespace {

using Names = std::vector<std::string>;

/// Removes a number from the end of `text`, and returns it.
std::optional<std::int64_t> take_number(std::string& text) {
  const std::size_t start = text.find_last_not_of("0123456789") + 1;
  const auto number = number_between(std::string_view(text).substr(start), "");
  if (number) text.erase(start);
  return number;
}

/// Removes a word from the end of `text`, with the separators around it. Returns whether it was
/// there.
bool take_word(std::string& text, std::string_view word) {
  const auto take_separator = [&] { text.erase(text.find_last_not_of("_-.") + 1); };
  take_separator();
  if (!text.ends_with(word)) return false;
  text.resize(text.size() - word.size());
  take_separator();
  return true;
}

Names verl_files_among(const Names& names) {
  Names files = ending_in(names, {".pt"});
  std::erase_if(files, [](const std::string& name) {
    return RankFileName::of(name).value_or(RankFileName{}).world_size == 0;
  });
  return files;
}

/// Whether a file is one of torch.save with a device mesh in it. Throws if it is damaged.
bool has_device_mesh(Store& store, const std::string& name) {
  const auto file = open_if_present(store, name);
  if (!file) return false;
  const Header header{
      .file = name, .file_size = file->size(), .bytes = read_torch_file_header(*file, false)};
  ManifestBuilder unused(Format::TorchSave);
  return MeshEvidence::of(TorchFile(unused, header).pickle()).world_size > 0;
}

/// The numbered files, if they are ranks' files. Only a DTensor proves that: model_0.pt and
/// model_1.pt may as well be two epochs.
Names find_proved_files(Store& store, const Names& names) {
  // Two files of each item are tried, so that a damaged one is named as such by the load.
  constexpr int kTriesPerItem = 2;
  constexpr auto kNumber = &std::pair<const std::string, std::int64_t>::second;
  std::map<std::string, std::map<std::string, std::int64_t>> items;  // the numbers by name
  for (const std::string& name : ending_in(names, {".pt", ".pth"})) {
    if (const auto parts = RankFileName::of(name)) items[parts->item][name] = parts->rank;
  }
  std::optional<std::int64_t> last_rank;
  std::size_t tried_items = 0;
  for (const auto& [item, numbers] : items) {
    if (last_rank || ++tried_items > limits::kFoldersForHint) break;
    bool is_proved = false;
    int tries = 0;
    for (const auto& file : numbers) {
      if (is_proved || ++tries > kTriesPerItem) break;
      succeeds([&] { is_proved = has_device_mesh(store, file.first); });
    }
    if (is_proved) last_rank = std::ranges::max_element(numbers, {}, kNumber)->second;
  }
  Names files;
  for (const auto& [item, numbers] : items) {
    // A file such as meta_epoch30.pt, whose number is no rank's, is none of the checkpoint's.
    if (!last_rank || std::ranges::min_element(numbers, {}, kNumber)->second > *last_rank) continue;
    for (const auto& [name, number] : numbers) files.push_back(name);
  }
  std::ranges::sort(files);
  return files;
}

}  // namespace

std::optional<RankFileName> RankFileName::of(const std::string& name) {
  const std::size_t dot = name.rfind('.');
  if (dot == std::string::npos) return std::nullopt;
  std::string prefix = name.substr(0, dot);
  const auto rank = take_number(prefix);
  if (!rank) return std::nullopt;
  RankFileName parts{.item = prefix.substr(prefix.rfind('/') + 1),
                     .rank = *rank,
                     .prefix = prefix,
                     .suffix = name.substr(dot),
                     .digits = name[prefix.size()] == '0' ? dot - prefix.size() : 1};
  if (!take_word(parts.item, "rank")) return parts;
  std::string item = parts.item;
  if (const auto world_size = take_number(item); world_size && take_word(item, "world_size")) {
    parts.item = item;
    parts.world_size = *world_size;
  }
  return parts;
}

std::string RankFileName::for_rank(std::int64_t other) const {
  const std::string number = std::to_string(other);
  return concat(prefix, std::string(digits - std::min(digits, number.size()), '0'), number, suffix);
}

bool is_verl_directory(const Names& names) { return !verl_files_among(names).empty(); }

std::optional<Discovery> discover_rank_files(Store& store, const Listing& listing) {
  const Names& names = listing.others;
  Names files = verl_files_among(names);
  // A step of verl's reinforcement learning has a directory for each model that it trains.
  if (files.empty() && contains(names, "actor")) {
    const Names within = names_in(store, "actor");
    if (contains(within, "dist_ckpt")) {
      return Discovery{.why_none = concat("it is a step of verl with Megatron; pass ",
                                          store.path_of("actor/dist_ckpt")),
                       .code = ErrorCode::Usage};
    }
    files = verl_files_among(within);
    for (std::string& file : files) file.insert(0, "actor/");
    if (!files.empty() && contains(names, "critic")) {
      return Discovery{.why_none = concat("it is a step of verl with two models; pass ",
                                          store.path_of("actor"), " or ", store.path_of("critic")),
                       .code = ErrorCode::Conflict};
    }
  }
  if (files.empty()) files = find_proved_files(store, names);
  if (files.empty()) return std::nullopt;
  return Discovery{.files = files, .format = Format::PerRankFiles};
}

ForeignRun find_verl_steps(Store& root, const Names& names, StepSearch /*search*/) {
  const auto latest = number_between(read_pointer(root, names, kTrackerName), "");
  ForeignRun run = numbered_steps(names, "global_step_", latest, kTrackerName);
  if (latest || run.steps.empty()) return run;
  const std::string& highest = std::ranges::max_element(run.steps)->directory;
  if (!contains(names_in(root, highest), "actor")) return {};
  return {.why_none = concat("it is a run of verl without its file ", kTrackerName,
                             ", so nothing tells which saves have finished; pass a step, such as ",
                             root.path_of(highest))};
}

}  // namespace shardkeep
