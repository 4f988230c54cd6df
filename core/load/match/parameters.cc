#include "load/match/parameters.h"

#include <algorithm>
#include <charconv>
#include <functional>
#include <map>
#include <set>
#include <unordered_map>
#include <unordered_set>

#include "base/error.h"
#include "load/match/pattern.h"
#include "load/match/wrappers.h"

namespace shardkeep {
namespace {

using Names = std::vector<std::string>;

constexpr std::string_view kFormerNameNote = "formerly ";

/// A parameter of the saved optimizer: listed in a group, with an entry in "state", or both.
struct SavedParameter {
  std::string key;
  /// Its key after the load's renames.
  std::string renamed;
  bool is_position = false;
  std::string own_name;
  ParameterPair where;
  bool is_taken = false;
};

class Pairer {
 public:
  Pairer(const SavedOptimizer& optimizer, const std::vector<LiveParameter>& live)
      : optimizer_(&optimizer), live_(&live), partners_(live.size(), kNone) {
    const std::string& note = nodes()[optimizer.node].note;
    if (note.starts_with(kOptimizerNote)) module_ = note.substr(kOptimizerNote.size());
    collect_saved();
  }

  std::vector<ParameterPair> run() {
    pair_by_module();
    pair_by_own_name();
    pair_by_position();
    std::vector<ParameterPair> pairs;
    pairs.reserve(partners_.size());
    for (const int partner : partners_) {
      pairs.push_back(partner == kNone ? ParameterPair{} : saved_[partner].where);
    }
    return pairs;
  }

 private:
  [[nodiscard]] const std::vector<Node>& nodes() const { return optimizer_->manifest->nodes; }
  [[nodiscard]] int origin_of(int node) const {
    return nodes()[node].origin == kNone ? node : nodes()[node].origin;
  }
  [[nodiscard]] const Node& original(int node) const {
    return (*optimizer_->original)[origin_of(node)];
  }

  [[nodiscard]] bool has_saved(int node) const {
    return optimizer_->manifest->is_held_by(node, optimizer_->rank);
  }

  void collect_saved() {
    std::unordered_map<std::string, std::size_t> by_key;
    for (int i = 0; i < std::ssize(optimizer_->listed); ++i) {
      const ListedParameter& one = optimizer_->listed[i];
      if (!by_key.emplace(one.key, saved_.size()).second) continue;
      saved_.push_back({one.key, one.key, one.is_position, one.own_name, {i, kNone}});
    }
    const int state = optimizer_->tree->child(optimizer_->node, Key::of("state"));
    if (state == kNone) return;
    for (const int entry : optimizer_->tree->children(state)) {
      const Key& key = original(entry).key;
      const auto [found, is_new] = by_key.emplace(key.text, saved_.size());
      if (is_new) saved_.push_back({key.text, "", key.kind == Key::Kind::Integer, "", {}});
      saved_[found->second].renamed = nodes()[entry].key.text;
      saved_[found->second].where.entry = entry;
    }
  }

  /// Pairs what is still unpaired by one kind of name. An empty name is none.
  void pair_by(const std::function<Names(const LiveParameter&)>& names_of_live,
               const std::function<std::string(const SavedParameter&)>& name_of_saved) {
    std::map<std::string, std::set<int>> wanted;
    std::map<std::string, std::vector<int>> offered;
    for (int i = 0; i < std::ssize(partners_); ++i) {
      for (std::string& name : partners_[i] == kNone ? names_of_live((*live_)[i]) : Names{}) {
        if (!name.empty()) wanted[std::move(name)].insert(i);
      }
    }
    for (int i = 0; i < std::ssize(saved_); ++i) {
      std::string name = saved_[i].is_taken ? "" : name_of_saved(saved_[i]);
      if (!name.empty()) offered[std::move(name)].push_back(i);
    }
    const auto keys_of = [](const auto& map) {
      std::vector<std::string_view> keys;
      keys.reserve(map.size());
      for (const auto& entry : map) keys.emplace_back(entry.first);
      return keys;
    };
    const std::vector<std::string_view> offered_names = keys_of(offered);
    const std::vector<int> found = pair_names(keys_of(wanted), offered_names);
    auto position = found.begin();
    for (const auto& [name, parameters] : wanted) {
      const int partner = *position++;
      if (partner == kNone) continue;
      const std::vector<int>& candidates = offered.at(std::string(offered_names[partner]));
      if (parameters.size() > 1 || candidates.size() > 1) {
        fail("several parameters are called ", in_quotes(name), ", so it is not known whose ",
             "moments those are; put the model in the state as it was when it was saved");
      }
      take(*parameters.begin(), candidates.front(), name);
    }
  }

  void take(int parameter, int partner, const std::string& name) {
    if (partners_[parameter] != kNone) {
      fail(in_quotes(name), " and ", in_quotes(saved_[partners_[parameter]].key),
           " were saved with moments of their own, but are one parameter here; untie them, or ",
           "leave the optimizer out");
    }
    partners_[parameter] = partner;
    saved_[partner].is_taken = true;
  }

  /// The names under which the tensors that fill a parameter were saved.
  [[nodiscard]] Names names_as_saved(const LiveParameter& one, bool is_full) const {
    Names names;
    for (const ParameterPlace& place : one.places) {
      if (place.saved == kNone) continue;
      if (const auto former = FormerName::in_note(original(place.saved).note)) {
        names.push_back(is_full ? former->dotted : former->key);
      } else {
        names.push_back(is_full ? dotted_name(*optimizer_->original, origin_of(place.saved))
                                : original(place.saved).key.text);
      }
    }
    return names;
  }

  /// The saved names, without wrappers, of the weights that a selection or a rename has kept.
  [[nodiscard]] std::unordered_set<std::string> list_loaded_names() const {
    std::unordered_set<std::string> names;
    for (const Node& node : nodes()) {
      if (node.is_left_out || is_container(node.kind)) continue;
      if (const auto former = FormerName::in_note(node.note)) {
        names.insert(without_wrappers(former->dotted));
      } else if (node.origin != kNone) {
        names.insert(without_wrappers(dotted_name(*optimizer_->original, node.origin)));
      }
    }
    return names;
  }

  /// If the save recorded the module, names start at the root of the state. Otherwise they are
  /// within some module, as torch's get_state_dict makes them, or else start at the root.
  void pair_by_module() {
    const std::unordered_set<std::string> loaded = list_loaded_names();
    const auto name_of = [&](const SavedParameter& one, const std::string& key) {
      return one.is_position ? "" : join_names(module_.value_or(""), key);
    };
    // For a weight that brings no moments, unless a rename has given its own name's tensor away.
    const auto names_as_they_are = [&](const LiveParameter& one, bool is_full) {
      Names names;
      for (const ParameterPlace& place : one.places) {
        const std::string full = join_names(place.module, place.name);
        if (!loaded.contains(without_wrappers(full))) names.push_back(is_full ? full : place.name);
      }
      return names;
    };
    for (const bool is_full : {false, true}) {
      if (module_ && !is_full) continue;
      pair_by([&](const auto& one) { return names_as_saved(one, is_full); },
              [&](const auto& one) { return name_of(one, one.key); });
      pair_by([&](const auto& one) { return names_as_they_are(one, is_full); },
              [&](const auto& one) { return name_of(one, one.renamed); });
    }
  }

  void pair_by_own_name() {
    // Where both sides have a module's names, those have decided.
    const auto is_decided = [&](const LiveParameter& one) {
      return module_ && !one.places.empty();
    };
    const auto own_name = [&](const LiveParameter& one) {
      return is_decided(one) ? Names{} : Names{one.own_name};
    };
    const auto module_names = [&](const LiveParameter& one) {
      Names names;
      for (const ParameterPlace& place : is_decided(one) ? decltype(one.places){} : one.places) {
        names.push_back(place.saved == kNone ? place.name : original(place.saved).key.text);
      }
      return names;
    };
    pair_by(own_name, &SavedParameter::own_name);
    pair_by(own_name, [](const SavedParameter& one) { return one.is_position ? "" : one.renamed; });
    pair_by(module_names, &SavedParameter::own_name);
  }

  [[nodiscard]] std::string label(int parameter) const {
    const LiveParameter& one = (*live_)[parameter];
    if (!one.places.empty()) return in_quotes(one.places.front().name);
    return one.own_name.empty() ? concat("parameter ", parameter) : in_quotes(one.own_name);
  }

  /// Whether the two have names of one kind, which have failed to pair them.
  static bool are_both_named(const LiveParameter& live, const SavedParameter& saved) {
    if (saved.is_position) return !saved.own_name.empty() && !live.own_name.empty();
    return !live.places.empty() || !live.own_name.empty();
  }

  void pair_by_position() {
    std::vector<int> unnamed;
    for (int i = 0; i < std::ssize(partners_); ++i) {
      const auto may_be_partner = [&](const SavedParameter& one) {
        return !one.is_taken && !are_both_named((*live_)[i], one);
      };
      if (partners_[i] == kNone && std::ranges::any_of(saved_, may_be_partner))
        unnamed.push_back(i);
    }
    if (unnamed.empty()) return;
    require_same_groups(unnamed.front());
    // The first of saved_ are now those of stage 0, in the order of the live ones.
    for (int i = 0; i < std::ssize(partners_); ++i) {
      if (partners_[i] == kNone || partners_[i] == i) continue;
      fail_for_position(unnamed.front(), concat(label(i), " has moved to another position"));
    }
    std::erase_if(unnamed, [&](int i) { return are_both_named((*live_)[i], saved_.at(i)); });
    const auto was_named = [&](int i) { return !saved_[i].is_position; };
    if (const auto named = std::ranges::find_if(unnamed, was_named);
        named != unnamed.end() && unnamed.size() > 1) {
      fail("its moments were saved under names, such as ", in_quotes(saved_[*named].key), ", but ",
           label(*named), " has no name here; put its module in the state too");
    }
    require_same_stage(unnamed);
    require_same_order(unnamed);
    for (const int i : unnamed) take(i, i, "");
  }

  [[noreturn]] void fail_for_position(int parameter, const std::string& finding) const {
    const LiveParameter& one = (*live_)[parameter];
    const bool has_name = !one.places.empty() || !one.own_name.empty();
    fail(finding, ", and ", label(parameter), " can be matched only by its position, as it has no ",
         "name ", has_name ? "in the checkpoint" : "here", "; ",
         has_name ? "" : "put its module in the state too, or ",
         "build the model and the optimizer as they were built then");
  }

  void require_same_groups(int unnamed) const {
    Dims theirs;
    Dims ours;
    const auto count = [](Dims& sizes, int group) {
      sizes.resize(std::max<std::size_t>(sizes.size(), group + 1));
      ++sizes[group];
    };
    std::unordered_set<std::string_view> keys;
    for (const ListedParameter& one : optimizer_->listed) {
      if (one.stage == 0) count(theirs, one.group);
      if (one.stage == 0) keys.insert(one.key);
      const bool is_new = one.stage > 0 && !keys.contains(one.key);
      if (is_new && !has_saved(optimizer_->node)) {
        fail_for_position(unnamed, "ranks saved different parameters under this key");
      }
    }
    for (const LiveParameter& one : *live_) count(ours, one.group);
    if (theirs == ours) return;
    const auto text = [](const Dims& sizes) {
      Names numbers;
      for (const std::int64_t size : sizes) numbers.push_back(std::to_string(size));
      return "[" + short_list(numbers) + "]";
    };
    fail_for_position(
        unnamed, concat("its groups had ", text(theirs), " parameters when it was saved, but have ",
                        text(ours), " here"));
  }

  /// Where pipeline stages saved under one key, a position means something else on each. It is good
  /// only on the rank that saved both it and the weight.
  void require_same_stage(const std::vector<int>& parameters) const {
    const auto holders = [&](int node) -> const Ranks& {
      return optimizer_->manifest->holder_sets[nodes()[node].holders];
    };
    for (const int i : parameters) {
      for (const ParameterPlace& place : (*live_)[i].places) {
        if (place.saved == kNone || (has_saved(place.saved) && has_saved(optimizer_->node)) ||
            std::ranges::includes(holders(place.saved), holders(optimizer_->node))) {
          continue;
        }
        fail_for_position(i, "ranks saved different parameters under this key");
      }
    }
  }

  /// Whether a saved mapping is a plain dict whose keys are sorted, which hides the model's order.
  [[nodiscard]] bool was_sorted(int mapping) const {
    std::vector<std::string_view> keys;
    for (const Node& node : *optimizer_->original) {
      if (node.parent == mapping) keys.emplace_back(node.key.text);
    }
    return (*optimizer_->original)[mapping].type.empty() && std::ranges::is_sorted(keys);
  }

  /// An optimizer is usually built from its model's parameters, in their order. So if the model now
  /// has them in another, the positions are in doubt. Only some formats keep that order.
  void require_same_order(const std::vector<int>& parameters) const {
    const Format format = optimizer_->manifest->format;
    if (format != Format::Native && format != Format::TorchSave) return;
    // By saved module and by group: the parameters in the order of the state, with their saved
    // nodes.
    std::map<std::pair<int, int>, std::map<int, std::pair<int, int>>> by_module;
    for (const int i : parameters) {
      const LiveParameter& one = (*live_)[i];
      if (one.places.empty() || one.places.front().saved == kNone) continue;
      const ParameterPlace& place = one.places.front();
      by_module[{original(place.saved).parent, one.group}][place.target] = {origin_of(place.saved),
                                                                            i};
    }
    for (const auto& [module, in_order] : by_module) {
      if (was_sorted(module.first)) continue;
      const auto is_reversed = [](const auto& a, const auto& b) { return a.second > b.second; };
      const auto first = std::ranges::adjacent_find(in_order, is_reversed);
      if (first == in_order.end()) continue;
      fail_for_position(first->second.second, "the model has its parameters in another order");
    }
  }

  const SavedOptimizer* optimizer_;
  const std::vector<LiveParameter>* live_;
  /// The dotted name of the module that the saved names are within, if the save recorded it.
  std::optional<std::string> module_;
  std::vector<SavedParameter> saved_;
  std::vector<int> partners_;  // for each live parameter, a position in saved_
};

/// One rank for each distinct form of the subtree at `top`: `own` first, if it saved that.
Ranks choose_stage_ranks(const Manifest& manifest, const TreeIndex& tree, int top, int own) {
  std::set<int> groups;
  const std::function<void(int)> collect = [&](int node) {
    groups.insert(manifest.nodes[node].holders);
    for (const int child : tree.children(node)) collect(child);
  };
  collect(top);
  if (groups.size() == 1) return {manifest.holder_sets[*groups.begin()].front()};
  std::map<int, std::vector<int>> memberships;
  for (const int group : groups) {
    for (const int rank : manifest.holder_sets[group]) memberships[rank].push_back(group);
  }
  Ranks chosen;
  std::set<std::vector<int>> seen;
  if (memberships.contains(own)) seen.insert(memberships[chosen.emplace_back(own)]);
  for (const auto& [rank, membership] : memberships) {
    if (seen.insert(membership).second) chosen.push_back(rank);
  }
  return chosen;
}

}  // namespace

std::string FormerName::to_note() const {
  return concat(kFormerNameNote, dotted.size() - key.size(), " ", dotted);
}

std::optional<FormerName> FormerName::in_note(std::string_view note) {
  if (!note.starts_with(kFormerNameNote)) return std::nullopt;
  note.remove_prefix(kFormerNameNote.size());
  std::size_t key_start = 0;
  std::from_chars(note.data(), note.data() + note.size(), key_start);
  const std::string dotted(note.substr(note.find(' ') + 1));
  return FormerName{dotted, dotted.substr(std::min(key_start, dotted.size()))};
}

std::vector<ParameterPair> pair_parameters(const SavedOptimizer& saved,
                                           const std::vector<LiveParameter>& live) {
  return Pairer(saved, live).run();
}

std::vector<ResultNode> list_stages(const Manifest& manifest, const TreeIndex& tree,
                                    const std::vector<int>& nodes, int rank) {
  std::vector<ResultNode> result;
  const auto add = [&](int parent, const Key& key, NodeKind kind) {
    result.push_back({{parent, key, kind, "", kNone, kNone, {}}});
    return static_cast<int>(result.size()) - 1;
  };
  const std::function<void(int, const Key&, int, int)> add_form = [&](int parent, const Key& key,
                                                                      int node, int holder) {
    while (node != kNone && has_versions(manifest.nodes[node].kind)) {
      node = manifest.version_of(tree.children(node), holder);
    }
    if (node == kNone || !manifest.is_held_by(node, holder)) return;
    const Node& saved = manifest.nodes[node];
    const int added = add(parent, key, saved.kind);
    result[added].node.type = saved.type;
    if (is_leaf(saved.kind)) result[added].node.array = saved.array;
    for (const int child : tree.children(node)) {
      const Node& item = manifest.nodes[child];
      const bool is_needed =
          item.key.is_index() || item.key.text == "params" || item.key.text == "param_names";
      if (is_needed || !item.is_left_out) add_form(added, item.key, child, holder);
    }
  };
  const int root = add(kNone, {}, NodeKind::List);
  for (std::int64_t i = 0; i < std::ssize(nodes); ++i) {
    const int forms = add(root, Key::of(i), NodeKind::List);
    std::int64_t stage = 0;
    for (const int holder : choose_stage_ranks(manifest, tree, nodes[i], rank)) {
      add_form(forms, Key::of(stage++), nodes[i], holder);
    }
  }
  return result;
}

std::vector<int> sharded_axes(const Manifest& manifest, int array) {
  const Layout& layout = manifest.layout_of(array);
  std::vector<int> axes;
  // Our own format also cuts up what is merely large.
  const bool has_one_holder =
      std::ranges::adjacent_find(layout.holders, std::not_equal_to{}) == layout.holders.end();
  if (layout.pieces.empty() || (manifest.format == Format::Native && has_one_holder)) return axes;
  const Box first = layout.pieces[0];
  for (int axis = 0; axis < std::ssize(layout.shape); ++axis) {
    if (first.sizes[axis] < layout.shape[axis]) axes.push_back(axis);
  }
  return axes;
}

}  // namespace shardkeep
