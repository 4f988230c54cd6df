// Finds Orbax's steps and items, and tells whether a save has finished.
#include "formats/orbax/folders.h"

#include <algorithm>
#include <array>

#include "base/contains.h"
#include "base/poll.h"
#include "formats/foreign_run.h"
#include "formats/model_folder.h"
#include "store/subdirectory.h"

namespace shardkeep {
namespace {

using Names = std::vector<std::string>;

constexpr const char* kStepMetadataName = "_CHECKPOINT_METADATA";
constexpr const char* kCommitName = "commit_success.txt";
/// On a disk, a directory has this in its name until its save has finished.
constexpr std::string_view kTemporaryMark = ".orbax-checkpoint-tmp";

/// The files that Orbax keeps beside the items of a step.
constexpr std::array<std::string_view, 3> kStepFiles{kStepMetadataName, kCommitName,
                                                     "orbax.checkpoint"};
/// What Orbax calls an item that the user has given no name.
constexpr std::array<std::string_view, 3> kUnnamedItems{"default", "state", "pytree"};

bool is_temporary(const std::string& name) {
  return name.find(kTemporaryMark) != std::string::npos;
}

/// Whether it is a step's directory. Early versions of Orbax have no file there, but only items.
bool is_step(Store& directory, const Names& names) {
  return is_orbax_directory(names) ||
         std::ranges::any_of(kUnnamedItems, [&](std::string_view item) {
           return contains(names, item) &&
                  is_orbax_directory(names_in(directory, std::string(item)));
         });
}

/// Whether the step in the directory at `prefix` records that it was committed, or that it was not.
std::optional<bool> find_commit(Store& store, const std::string& prefix) {
  if (open_if_present(store, prefix + kCommitName)) return true;
  const auto text = read_file(store, prefix + kStepMetadataName, limits::kCompanionBytes);
  if (!text) return std::nullopt;
  return !config_numbers(*text, "commit_timestamp_nsecs").empty();
}

/// Why the save in a step's or an item's directory has not finished, or "" if it has.
std::string why_unfinished(Store& store, const Names& names) {
  const std::string path = store.path_of("");
  const std::string own_name = path.substr(path.rfind('/') + 1);
  if (is_temporary(own_name)) return "Orbax gave it the name of a save in progress";
  if (const auto item = std::ranges::find_if(names, is_temporary); item != names.end())
    return concat("its item ", *item, " is still in progress");
  if (contains(names, kCommitName)) return "";
  std::optional<bool> is_committed = find_commit(store, "");
  if (!is_committed && contains(names, kTreeMetadataName)) {
    succeeds([&] { is_committed = find_commit(store, "../"); });  // it may be an item of a step
  }
  // Without any record, the directory's name is the commit, unless the storage cannot rename.
  if (is_committed.value_or(!store.traits().is_bucket)) return "";
  return concat("it has no ", kCommitName, ", and no ", kStepMetadataName,
                " with a time of commit");
}

OrbaxItem::Kind kind_of_item(const Names& names) {
  if (contains(names, kTreeMetadataName)) return OrbaxItem::Kind::Tree;
  const bool is_json = names.size() == 1 && (names[0] == "metadata" || names[0] == "data.json");
  return is_json ? OrbaxItem::Kind::Json : OrbaxItem::Kind::Other;
}

/// The number that a step's name ends in, which is all of the name or follows an underscore.
std::optional<std::int64_t> step_in_name(const std::string& name) {
  return number_between(std::string_view(name).substr(name.rfind('_') + 1), "");
}

/// Whether the name ends in a number such as 1.5, which Flax allows for a step.
bool has_fractional_step(std::string_view name) {
  name.remove_prefix(name.rfind('_') + 1);
  const std::size_t point = name.find('.');
  return point != std::string_view::npos && is_number(name.substr(0, point)) &&
         is_number(name.substr(point + 1));
}

}  // namespace

bool is_orbax_directory(const Names& names) {
  return std::ranges::any_of(names, [](const std::string& name) {
    return name == kTreeMetadataName || name == kStepMetadataName || name == "orbax.checkpoint" ||
           name == "manifest.ocdbt" || name.starts_with("ocdbt.process_");
  });
}

std::vector<OrbaxItem> list_orbax_items(Store& step, const Names& names) {
  const auto fail_without_tree = [&](const std::string& prefix, const Names& within) {
    if (contains(within, "checkpoint")) {
      fail(ErrorCode::Unsupported, "an early Orbax wrote it, with its tree in the msgpack file ",
           prefix, "checkpoint; restore it with Orbax, and save it again");
    }
    const std::string name = prefix + kTreeMetadataName;
    fail({.code = ErrorCode::FileLost, .path = step.path_of(name)},
         "it is a checkpoint of Orbax that lacks ", name, ": the save never finished, or the file ",
         "is lost");
  };
  const auto has_arrays = [](const Names& within) {
    return contains(within, "manifest.ocdbt") || contains(within, "_sharding") ||
           contains(within, "ocdbt.process_0");
  };
  if (contains(names, kTreeMetadataName)) return {{.names = names}};
  if (has_arrays(names)) fail_without_tree("", names);

  std::vector<OrbaxItem> items;
  for (const std::string& name : names) {
    Names within =
        contains(kStepFiles, name) || name.starts_with('.') ? Names{} : names_in(step, name);
    std::erase_if(within, [](const std::string& one) { return contains(kStepFiles, one); });
    // "metrics" is the manager's own record of the step.
    if (within.empty() || within == Names{"metrics"}) continue;
    const OrbaxItem::Kind kind = kind_of_item(within);
    if (kind != OrbaxItem::Kind::Tree && has_arrays(within)) fail_without_tree(name + "/", within);
    items.push_back({.kind = kind, .prefix = name + "/", .key = name, .names = std::move(within)});
  }
  if (std::ranges::count(items, OrbaxItem::Kind::Tree, &OrbaxItem::kind) == 0)
    fail_without_tree(items.empty() ? "" : items[0].prefix, items.empty() ? names : items[0].names);
  if (items.size() == 1 && contains(kUnnamedItems, items[0].key)) items[0].key.clear();
  return items;
}

std::optional<Discovery> discover_orbax(Store& store, const Listing& listing) {
  if (!is_step(store, listing.others)) return std::nullopt;
  if (const std::string why = why_unfinished(store, listing.others); !why.empty()) {
    return Discovery{.why_none = concat("it is a save of Orbax that never finished: ", why,
                                        "; load an earlier step"),
                     .code = ErrorCode::Unfinished};
  }
  // The one header is read from all items. It goes by the name of the first tree's file.
  const std::vector<OrbaxItem> items = list_orbax_items(store, listing.others);
  const auto tree = std::ranges::find(items, OrbaxItem::Kind::Tree, &OrbaxItem::kind);
  return Discovery{.files = {tree->prefix + kTreeMetadataName}, .format = Format::Orbax};
}

ForeignRun find_orbax_steps(Store& root, const Names& names, StepSearch search) {
  std::vector<ForeignStep> candidates;
  std::string unfinished;
  for (const std::string& name : names) {
    if (const auto number = step_in_name(name)) candidates.push_back({*number, name});
    if (is_temporary(name)) unfinished = name;
    if (has_fractional_step(name) && is_orbax_directory(names_in(root, name))) {
      return {.why_none = concat("it is a run of Orbax with a step that is no whole number (", name,
                                 "/); pass the directory of a step"),
              .code = ErrorCode::Unsupported};
    }
  }
  std::ranges::sort(candidates, std::greater{});
  // Whether a root is a run shows in its last few steps. A run of torch_xla's has such names too.
  if (search == StepSearch::Any)
    candidates.resize(std::min(candidates.size(), limits::kStepsForRecognition));

  enum class Found : std::uint8_t { Other, Unfinished, Finished };
  std::vector<Found> found(candidates.size());
  for_each_request(root, candidates.size(), [&](std::size_t i) {
    PollScope::poll();
    const Names within = names_in(root, candidates[i].directory);
    Subdirectory step(root, candidates[i].directory);
    if (!is_step(step, within)) return;
    found[i] = why_unfinished(step, within).empty() ? Found::Finished : Found::Unfinished;
  });

  ForeignRun run;
  const auto series_of = [](const ForeignStep& step) {
    return step.directory.substr(0, step.directory.rfind('_') + 1);
  };
  for (std::size_t i = 0; i < candidates.size(); ++i) {
    if (found[i] == Found::Unfinished) unfinished = candidates[i].directory;
    if (found[i] != Found::Finished) continue;
    if (!run.steps.empty() && (series_of(candidates[i]) != series_of(run.steps.back()) ||
                               candidates[i].number == run.steps.back().number)) {
      return {
          .why_none = concat("it holds several runs of Orbax (", run.steps.back().directory, "/, ",
                             candidates[i].directory, "/); pass the directory of a step"),
          .code = ErrorCode::Conflict};
    }
    run.steps.push_back(candidates[i]);
  }
  if (!run.steps.empty() || unfinished.empty()) return run;
  return {.why_none = concat("it is a run of Orbax with no finished step: the save of ", unfinished,
                             " never finished"),
          .code = ErrorCode::Unfinished};
}

}  // namespace shardkeep
