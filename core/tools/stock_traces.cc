#include "tools/stock_traces.h"

#include <algorithm>
#include <set>

#include "formats/torch/pickle.h"

namespace shardkeep {
namespace {

using ProblemKind = Verification::Problem::Kind;

constexpr const char* kDroppedShards =
    "torch_xla's SPMDSavePlanner drops a shard that one host holds on several devices, and reports "
    "success (pytorch/xla#7919). What it dropped was never written. Save with shardkeep.install() "
    "or shardkeep.xla from now on.";

/// The keys that the save's planner was given, and that the index has no entry for.
std::vector<std::string> keys_without_data(const Manifest& manifest) {
  std::vector<std::string> lost;
  if (manifest.stock_index.empty()) return lost;
  std::set<std::string_view> stored;
  for (const Node& node : manifest.nodes) {
    if (node.dcp_name) stored.insert(*node.dcp_name);
  }
  const Pickle pickle(manifest.stock_index);
  const PickleObject* planned = pickle.root().find("planner_data");
  if (planned == nullptr) return lost;
  for (const auto& [name, path] : planned->pairs) {
    // A planner may keep anything there, but only flattening keeps paths.
    const bool is_path = name->kind == PickleObject::Kind::Text &&
                         path->kind == PickleObject::Kind::Tuple && !path->items.empty() &&
                         name->text.starts_with(path->items.front()->text);
    if (is_path && !stored.contains(name->text)) lost.emplace_back(name->text);
  }
  return lost;
}

/// The data files of stock DCP's in a directory that its index does not name.
struct UnusedFiles {
  std::vector<std::string> empty;
  std::vector<std::string> filled;
};

UnusedFiles unused_files(Store& store, const std::vector<DataFile>& used) {
  std::set<std::string> names;
  for (std::string& name : list_checkpoint(store).stock_data) names.insert(std::move(name));
  for (const DataFile& file : used) names.erase(file.name);
  UnusedFiles unused;
  for (const std::string& name : names)
    (store.open(name)->size() == 0 ? unused.empty : unused.filled).push_back(name);
  return unused;
}

}  // namespace

void diagnose_stock(Store& store, const Manifest& manifest, Verification& out) {
  for (std::string& key : keys_without_data(manifest)) {
    out.problems.push_back({.kind = ProblemKind::Missing,
                            .what = "the save was given this key, but stored nothing of it",
                            .key = std::move(key)});
  }
  const bool has_lost_shards = std::ranges::any_of(out.problems, [](const auto& problem) {
    return problem.kind == ProblemKind::Gap ||
           (problem.kind == ProblemKind::Missing && problem.file.empty());
  });
  const auto [empty, stale] = unused_files(store, manifest.files);
  if (has_lost_shards) {
    out.advice.push_back(concat(
        "This looks like a known fault: ", kDroppedShards,
        " Stock DCP loads a tensor with a gap without an error, and leaves the gap as it was."));
  }
  if (!empty.empty()) {
    out.advice.push_back(concat(
        "Some ranks wrote nothing (", short_list(empty), ")",
        has_lost_shards ? ", which fits that." : ", which is normal if they held only replicas."));
  }
  if (!stale.empty()) {
    out.advice.push_back(concat("The index does not use ", short_list(stale),
                                ", which an earlier save may have left."));
  }
}

void diagnose_unindexed_stock(Store& store, Verification& out) {
  const auto [empty, filled] = unused_files(store, {});
  if (empty.empty() || !list_checkpoint(store).dcp_indexes.empty()) return;
  out.advice.push_back(
      concat("Only rank 0 writes .metadata, so pass its directory too. It will tell whether ",
             short_list(empty), " is empty for this known fault: ", kDroppedShards));
}

}  // namespace shardkeep
