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
  Names files;
  std::map<std::string, int> tries;
  bool is_proved = false;
  for (const std::string& name : ending_in(names, {".pt", ".pth"})) {
    const auto parts = RankFileName::of(name);
    if (!parts) continue;
    files.push_back(name);
    if (is_proved || tries.size() > limits::kFoldersForHint || ++tries[parts->item] > kTriesPerItem)
      continue;
    succeeds([&] { is_proved = has_device_mesh(store, name); });
  }
  return is_proved ? files : Names{};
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
    files = verl_files_among(names_in(store, "actor"));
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
  return latest ? numbered_steps(names, "global_step_", latest, kTrackerName) : ForeignRun{};
}

}  // namespace shardkeep
