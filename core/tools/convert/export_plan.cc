#include "tools/convert/export_plan.h"

#include <algorithm>
#include <functional>
#include <map>
#include <set>
#include <utility>

#include "base/advice.h"
#include "base/error.h"
#include "load/map/layout_map.h"
#include "load/map/result_checks.h"
#include "load/match/parameters.h"
#include "load/match/pattern.h"
#include "load/match/selection.h"
#include "load/match/wrappers.h"
#include "tools/keys.h"

namespace shardkeep {
namespace {

std::string without_final_dot(std::string name) {
  if (name.ends_with('.')) name.pop_back();
  return name;
}

/// Drops the nodes that are left out, and all below them.
std::vector<Node> pruned(const std::vector<Node>& nodes) {
  std::vector<Node> kept;
  std::vector<int> numbers(nodes.size(), kNone);
  for (std::size_t i = 0; i < nodes.size(); ++i) {
    const Node& node = nodes[i];
    if (i > 0 && (node.is_left_out || numbers[node.parent] == kNone)) continue;
    numbers[i] = static_cast<int>(kept.size());
    kept.push_back(node);
    if (i > 0) kept.back().parent = numbers[node.parent];
  }
  return kept;
}

/// Drops all that matches a pattern. Each pattern has to match something.
void exclude(std::vector<Node>& nodes, const std::vector<std::string>& patterns) {
  const std::vector<std::string> names = entry_names(nodes);
  for (const std::string& pattern : patterns) {
    bool has_matched = false;
    for (int i = 1; i < std::ssize(nodes); ++i) {
      if (!matches(pattern, dotted_name(nodes, i))) continue;
      has_matched = nodes[i].is_left_out = true;
    }
    if (!has_matched) fail_for_key("the exclusion", pattern, names);
  }
  nodes = pruned(nodes);
  if (std::ranges::all_of(nodes, is_container, &Node::kind))
    fail(ErrorCode::Usage, "the exclusions leave nothing to write");
}

void require_subtree(const char* option, const std::string& subtree,
                     const std::vector<Node>& nodes) {
  const std::vector<std::string> names = entry_names(nodes);
  const auto is_within = [&](const std::string& name) {
    return name == subtree || name.starts_with(subtree + ".");
  };
  if (!subtree.empty() && std::ranges::none_of(names, is_within))
    fail_for_key(option, subtree, names);
}

/// Keeps only what lies below `prefix`, and strips that from the names.
void take_subtree(std::vector<Node>& nodes, const std::string& prefix) {
  require_subtree("the prefix", prefix, nodes);
  if (std::ranges::count(entry_names(nodes), prefix) > 0) {
    fail({.code = ErrorCode::Usage, .key = prefix}, "the prefix ", in_quotes(prefix),
         " is a single entry, which would be left without a name; pass the subtree that holds it");
  }
  nodes = pruned(apply_selection(nodes, {.names = std::vector{prefix}, .renames = {{prefix, ""}}}));
}

/// Lets an optimizer's moments still find their weights after a rename. Moments keep the names that
/// the optimizer's groups list, so each renamed weight gets a note of its former name. Throws if a
/// moment itself would be renamed.
void keep_moments_with_weights(const std::vector<Node>& before, std::vector<Node>& renamed) {
  const std::vector<int> optimizers = find_optimizers(before);
  if (std::ranges::count(optimizers, kNone) == std::ssize(optimizers)) return;
  for (int i = 1; i < std::ssize(renamed); ++i) {
    Node& node = renamed[i];
    if (node.origin == kNone || is_container(node.kind)) continue;
    const std::string former = dotted_name(before, node.origin);
    const std::string name = dotted_name(renamed, i);
    const int optimizer = optimizers[node.origin];
    if (optimizer == kNone && node.note.empty() && name != former) {
      node.note = FormerName{former, before[node.origin].key.text}.to_note();
    }
    if (optimizer == kNone) continue;
    const std::string within = former.substr(dotted_name(before, optimizer).size());
    if (optimizer != 0 && within.starts_with(".state.") && !name.ends_with(within)) {
      fail({.code = ErrorCode::Usage, .key = former}, "the rename would part ", in_quotes(former),
           " from its parameter; rename only the ",
           "weights, which their moments follow, or leave the optimizer out");
    }
  }
}

void rename(std::vector<Node>& nodes, decltype(Selection::renames) renames) {
  const std::vector<std::string> names = entry_names(nodes);
  const std::set<std::string> known(names.begin(), names.end());
  for (auto& [from, to] : renames) {
    from = without_final_dot(from);
    to = without_final_dot(to);
    if (!known.contains(from) && !Pattern::fitting(from, names))
      require_subtree("the rename of", from, nodes);
  }
  const bool was_flat = std::ranges::all_of(
      nodes, [](const Node& node) { return node.parent == kNone || is_leaf(node.kind); });
  const std::vector<Node> before =
      std::exchange(nodes, apply_selection(nodes, {.names = {}, .renames = renames}));
  keep_moments_with_weights(before, nodes);
  if (!was_flat) return;
  // A flat tree, such as a model's state dict, stays flat even if a new name has dots.
  std::vector<Node> flat{nodes.front()};
  for (int i = 1; i < std::ssize(nodes); ++i) {
    if (!is_leaf(nodes[i].kind)) continue;
    Node& leaf = flat.emplace_back(nodes[i]);
    if (std::exchange(leaf.parent, 0) != 0) leaf.key = Key::of(dotted_name(nodes, i));
  }
  nodes = std::move(flat);
}

void drop_wrappers(std::vector<Node>& nodes) {
  const std::vector<std::string> names = entry_names(nodes);
  const std::vector<std::string> bare = unwrap_model(names);
  decltype(Selection::renames) renames;
  for (std::size_t i = 0; i < names.size(); ++i) {
    if (bare[i] != names[i]) renames.emplace_back(names[i], bare[i]);
  }
  if (!renames.empty()) rename(nodes, std::move(renames));
}

/// Puts one version in the place of each node that has several. Returns the names of those for
/// which it took the lowest rank's without being asked.
std::vector<std::string> choose_versions(const Manifest& source, std::vector<Node>& nodes,
                                         const FromRank& from_rank) {
  Manifest view;  // the source, with the tree as it has been chosen
  std::tie(view.arrays, view.layouts, view.holder_sets) =
      std::tie(source.arrays, source.layouts, source.holder_sets);
  view.nodes = std::exchange(nodes, {});
  const TreeIndex tree(view.nodes);
  std::vector<std::string> names;
  const auto choose = [&](int number) {
    const Versions versions(view, tree, number);
    const bool is_declared = view.nodes[number].kind == NodeKind::PerRank;
    const int chosen = versions.substitute(is_declared && !from_rank ? kLowestRank : from_rank);
    if (chosen == kNone) {
      fail({.code = ErrorCode::Mismatch, .key = dotted_name(view.nodes, number)},
           versions.explain_choice(from_rank));
    }
    if (!from_rank && tree.children(number).size() > 1) {
      names.push_back(in_quotes(dotted_name(view.nodes, number)));
    }
    return chosen;
  };
  const std::function<void(int, int)> add = [&](int number, int parent) {
    const Key key = view.nodes[number].key;
    while (has_versions(view.nodes[number].kind)) number = choose(number);
    const Node& node = view.nodes[number];
    const auto added = static_cast<int>(nodes.size());
    const int array = is_leaf(node.kind) ? node.array : kNone;
    nodes.push_back({.parent = parent,
                     .key = key,
                     .kind = node.kind,
                     .type = node.type,
                     .array = array,
                     .dcp_name = {},
                     .note = node.note});
    for (const int child : tree.children(number)) add(child, added);
  };
  add(0, kNone);
  return names;
}

void drop_optimizers(ExportPlan& plan) {
  const std::vector<int> optimizers = find_optimizers(plan.nodes);
  std::vector<std::string> names;
  for (int i = 1; i < std::ssize(plan.nodes); ++i) {
    if (optimizers[i] != i) continue;
    plan.nodes[i].is_left_out = true;
    names.push_back(in_quotes(dotted_name(plan.nodes, i)));
  }
  if (names.empty()) return;
  plan.nodes = pruned(plan.nodes);
  plan.warnings.push_back("an optimizer's state has no mean, so the result lacks " +
                          short_list(names));
}

/// The node of the recorded model that a choice stands for, or kNone. That is the one at the prefix
/// or around it. Without a prefix it is the only one.
int find_recorded_model(const std::vector<Node>& nodes, const std::string& prefix) {
  std::vector<int> found;
  for (int i = 0; i < std::ssize(nodes); ++i) {
    if (!ModelRecord::is_note(nodes[i].note)) continue;
    const std::string name = i == 0 ? "" : dotted_name(nodes, i);
    if (name == prefix) return i;
    const std::string within = prefix.empty() ? "" : ModelRecord::from_note(nodes[i].note).within;
    if (prefix.empty() || without_wrappers(prefix) == join_names(name, within)) found.push_back(i);
  }
  return found.size() == 1 ? found.front() : kNone;
}

/// For a plan of a module that holds the recorded model: takes that model if the module has nothing
/// else. Otherwise the module is what was asked for, and the record is not about that.
void enter_model(ExportPlan& plan) {
  const std::string within = plan.record->within;
  if (within.empty()) return;
  const auto is_within = [&](const std::string& name) { return name.starts_with(within + "."); };
  if (std::ranges::all_of(entry_names(plan.nodes), is_within)) {
    take_subtree(plan.nodes, within);
  } else {
    plan.record.reset();
  }
}

/// Applies the choice's prefix and renames, and finds the record of the model.
void choose_keys(ExportPlan& plan, const ExportChoice& choice) {
  std::string prefix = without_final_dot(choice.prefix);
  const int model = find_recorded_model(plan.nodes, prefix);
  const std::string note = model == kNone ? "" : plan.nodes[model].note;
  const std::string name = model == kNone || model == 0 ? "" : dotted_name(plan.nodes, model);
  if (model != kNone && choice.is_for_folder)
    plan.record = std::make_shared<ModelRecord>(ModelRecord::from_note(note));
  if (plan.record && prefix.empty() && choice.renames.empty()) prefix = name;

  if (!prefix.empty()) take_subtree(plan.nodes, prefix);
  if (model != kNone && prefix == name) plan.nodes.front().note = note;
  if (!choice.renames.empty()) rename(plan.nodes, choice.renames);
  if (choice.is_for_folder) drop_wrappers(plan.nodes);
  if (plan.record && prefix == name && choice.renames.empty()) enter_model(plan);
  for (Node& node : plan.nodes) {
    // An optimizer's note names its module, whose name may have changed.
    const bool is_renamed = !prefix.empty() || !choice.renames.empty();
    if (is_renamed && node.note.starts_with(kOptimizerNote)) node.note.clear();
  }
}

/// Throws if a tensor of the plan would be wrong as it is written.
void require_complete_tensors(const ExportPlan& plan, const Manifest& manifest) {
  const std::vector<int> arrays = plan.arrays_of(NodeKind::Tensor);
  std::set<int> written;
  for (const int array : arrays) {
    if (manifest.arrays[array].has_kept_part()) fail_for_kept_part(plan.key_of(array));
    if (!manifest.arrays[array].refusal.empty()) manifest.require_readable(array);
    for (const int source : manifest.as_mapped(array, "").arrays()) written.insert(source);
  }
  for (const int array : arrays) {
    const int quantized = manifest.quantized_source(array);
    if (quantized == kNone) continue;
    if (!written.contains(manifest.arrays[quantized].scales))
      fail_for_lost_scales(manifest, quantized);
    if (plan.dtypes[array] == manifest.arrays[array].dtype) continue;
    fail({.code = ErrorCode::Mismatch, .key = plan.key_of(array)}, plan.name_of(array),
         " is quantized, and a cast would ignore its scales", advice(Advice::Dequantize));
  }
}

}  // namespace

ExportPlan ExportPlan::of(const Manifest& manifest, const ExportChoice& choice) {
  ExportPlan plan{.nodes = manifest.nodes, .dtypes = {}, .warnings = {}};
  // A safetensors file stores a tied weight once. Here it gets its other names back.
  for (const auto& [alias, stored] : manifest.aliases) {
    const auto original = std::ranges::find(manifest.nodes, stored, &Node::dcp_name);
    if (original == manifest.nodes.end()) continue;
    Node twin = *original;
    twin.key = Key::of(alias);
    plan.nodes.push_back(std::move(twin));
  }
  if (!choice.excluded.empty()) exclude(plan.nodes, choice.excluded);
  choose_keys(plan, choice);
  if (choice.drops_optimizers) drop_optimizers(plan);
  if (const auto names = choose_versions(manifest, plan.nodes, choice.from_rank); !names.empty()) {
    plan.warnings.push_back(concat("each rank saved its own ", short_list(names),
                                   ", and only the lowest rank's is taken"));
  }
  for (const Array& array : manifest.arrays) {
    const bool is_cast = choice.dtype != nullptr && array.dtype->kind == DType::Kind::Float;
    plan.dtypes.push_back(is_cast ? choice.dtype : array.dtype);
  }
  require_complete_tensors(plan, manifest);
  return plan;
}

std::vector<int> ExportPlan::arrays_of(NodeKind kind) const {
  std::set<int> arrays;
  for (const Node& node : nodes) {
    if (node.kind == kind) arrays.insert(node.array);
  }
  return {arrays.begin(), arrays.end()};
}

std::string ExportPlan::key_of(int array) const {
  const auto node = std::ranges::find(nodes, array, &Node::array);
  return dotted_name(nodes, static_cast<int>(node - nodes.begin()));
}

std::string ExportPlan::name_of(int array) const { return in_quotes(key_of(array)); }

const DType& float_dtype_named(std::string name) {
  const std::string typed = name;
  for (char& letter : name)
    letter = letter >= 'A' && letter <= 'Z' ? static_cast<char>(letter - 'A' + 'a') : letter;
  if (name.starts_with("torch.")) name.erase(0, name.find('.') + 1);
  const std::map<std::string, std::string> aliases{
      {"bf16", "bfloat16"}, {"fp16", "float16"},  {"f16", "float16"},   {"half", "float16"},
      {"fp32", "float32"},  {"f32", "float32"},   {"float", "float32"}, {"fp64", "float64"},
      {"f64", "float64"},   {"double", "float64"}};
  const DType* dtype = find_dtype(aliases.contains(name) ? aliases.at(name) : name);
  if (dtype == nullptr || dtype->kind != DType::Kind::Float) {
    fail(ErrorCode::Usage, in_quotes(typed),
         " is no floating-point dtype; pass one such as bfloat16, float16 or float32");
  }
  return *dtype;
}

}  // namespace shardkeep
