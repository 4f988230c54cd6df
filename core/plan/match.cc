#include "plan/match.h"

#include <algorithm>
#include <unordered_map>
#include <unordered_set>
#include <utility>

#include "base/error.h"
#include "format/file_names.h"
#include "geometry/cast.h"

namespace shardkeep {
namespace {

/// The rest of such a type names the algorithm.
bool is_random_key(const std::string& type) { return type.starts_with("jax["); }

class Matcher {
 public:
  Matcher(const Manifest& manifest, const State& target, const Loader& loader,
          const MatchOptions& options)
      : manifest_(&manifest),
        target_(&target),
        saved_tree_(manifest.nodes),
        target_tree_(target.nodes),
        rank_(loader.rank),
        same_world_(loader.world_size == manifest.world_size),
        is_rearranged_(loader.is_rearranged),
        hands_all_(!same_world_ || loader.is_rearranged || target.nodes.empty()),
        options_(options) {
    out_.asked.resize(manifest.nodes.size());
  }

  Match run() {
    visit({kNone, {}}, target_->nodes.empty() ? kNone : 0, 0);
    list_missing();
    return std::move(out_);
  }

 private:
  /// Where in the result a node goes.
  struct Place {
    int parent;
    Key key;
  };

  [[nodiscard]] const Node& saved_node(int saved) const { return manifest_->nodes[saved]; }
  [[nodiscard]] const Node& target_node(int target) const { return target_->nodes[target]; }
  [[nodiscard]] std::string saved_name(int saved) const {
    return in_quotes(dotted_name(manifest_->nodes, saved));
  }

  int emit(const Place& place, const Node& like, int array, int target, bool in_place) {
    out_.result.push_back(
        {{place.parent, place.key, like.kind, like.type, array, kNone, {}}, target, in_place});
    return static_cast<int>(out_.result.size()) - 1;
  }

  void keep(const Place& place, int target) {
    Node value;
    value.kind = NodeKind::Value;
    if (target != kNone || place.parent == kNone) emit(place, value, kNone, target, true);
  }

  /// A tensor is not missing if it is filled under another name: exports keep one of a tied pair.
  void list_missing() {
    const auto identity_of = [&](int target) {
      const Node& node = target_node(target);
      return node.kind == NodeKind::Tensor ? target_->arrays[node.array].identity() : "";
    };
    std::unordered_set<std::string> filled;
    for (const ResultNode& result : out_.result) {
      if (unsaved_.empty() || !result.in_place || result.node.array == kNone) continue;
      filled.insert(identity_of(result.target));
    }
    filled.erase("");
    for (const int target : unsaved_) {
      if (filled.contains(identity_of(target))) continue;
      out_.findings.missing.push_back(dotted_name(target_->nodes, target));
    }
  }

  int own_version(int saved) {
    const int own = same_world_ ? manifest_->version_of(saved_tree_.children(saved), rank_) : kNone;
    if (own != kNone && is_rearranged_) out_.findings.by_number.push_back(saved_name(saved));
    return own;
  }

  /// Either of `target` and `saved` may be kNone. `replaced` is a target that gives way.
  void visit(const Place& place, int target, int saved, int replaced = kNone) {
    if (saved == kNone) {
      visit_unsaved(place, target);
      return;
    }
    if (saved_node(saved).is_left_out) {
      keep(place, target);
      return;
    }
    out_.asked[saved] = true;
    out_.findings.has_match |= !is_container(saved_node(saved).kind);
    if (target != kNone && !hands_all_ && !manifest_->is_held_by(saved, rank_)) {
      out_.findings.has_moved = true;
    }
    if (target != kNone && target_node(target).kind == NodeKind::PerRank) {
      visit({emit(place, target_node(target), kNone, target, true), {}},
            target_tree_.children(target).at(0), saved);
    } else if (saved_node(saved).kind == NodeKind::Differs) {
      const int own = own_version(saved);
      if (own == kNone) out_.findings.from_lowest_rank.push_back(saved_name(saved));
      visit(place, target, own == kNone ? saved_tree_.children(saved).front() : own, replaced);
    } else if (saved_node(saved).kind == NodeKind::PerRank) {
      visit_per_rank(place, target, saved);
    } else if (target == kNone) {
      build(place, saved, replaced);
    } else if (gives_way(target, saved)) {
      const bool takes_all = target_->fits[target] == Fit::TakesAll;
      const bool before = std::exchange(hands_all_, hands_all_ || takes_all);
      build(place, saved, target);
      hands_all_ = before;
    } else if (is_container(target_node(target).kind) && is_container(saved_node(saved).kind)) {
      visit_container(place, target, saved);
    } else {
      visit_tensor(place, target, saved);
    }
  }

  [[nodiscard]] bool holds_tensor(int target) const {
    return target_node(target).kind == NodeKind::Tensor ||
           std::ranges::any_of(target_tree_.children(target),
                               [&](int child) { return holds_tensor(child); });
  }

  [[nodiscard]] bool gives_way(int target, int saved) const {
    const Node& node = target_node(target);
    const NodeKind saved_kind = saved_node(saved).kind;
    const Fit fit = target_->fits[target];
    if (node.kind == NodeKind::Tensor && saved_kind == NodeKind::Tensor) {
      const Dims& shape = manifest_->layout_of(saved_node(saved).array).shape;
      return fit == Fit::Follows && target_->arrays[node.array].shape != shape;
    }
    if (node.kind == saved_kind) return node.kind == NodeKind::Value;
    if (node.kind == NodeKind::Value || fit == Fit::Follows) return true;
    if (saved_kind != NodeKind::Value) return false;
    // As for stock DCP. torch 2.3 and torch_xla also store a container without tensors as a value.
    if (options_.lenient) return node.kind == NodeKind::Tensor || !holds_tensor(target);
    // DCP's rules, which the stand-in saves by, make values of tuples and NumPy arrays. A Stateful
    // object can take those as they come; anywhere else the caller's arrays would go unfilled.
    return fit == Fit::Grows && (node.kind == NodeKind::Tuple || node.kind == NodeKind::Tensor);
  }

  /// Stock DCP stores every key as text. Among keys that are all numbers, one becomes that again.
  [[nodiscard]] Key key_among(int target, const Key& saved) const {
    const auto is_integer = [&](int child) {
      return target_node(child).key.kind == Key::Kind::Integer;
    };
    const std::vector<int>& children = target_tree_.children(target);
    const bool was_number = manifest_->format == Format::StockDcp && !children.empty() &&
                            saved.text.size() < 18 && is_number(saved.text) &&
                            is_integer(children.front()) && is_integer(children.back());
    return was_number ? Key::of(std::stoll(saved.text)) : saved;
  }

  /// Whether this rank is handed a saved child that it did not ask for by key. Ranks that come
  /// back as they were get what they saved, and not also what only others did.
  [[nodiscard]] bool is_handed(int saved, int child) const {
    return hands_all_ || !manifest_->is_held_by(saved, rank_) ||
           manifest_->is_held_by(child, rank_);
  }

  void build(const Place& place, int saved, int replaced) {
    const Node& node = saved_node(saved);
    const int result = emit(place, node, is_leaf(node.kind) ? node.array : kNone, replaced, false);
    for (const int child : saved_tree_.children(saved)) {
      if (is_handed(saved, child)) visit({result, saved_node(child).key}, kNone, child);
    }
  }

  void visit_per_rank(const Place& place, int target, int saved) {
    if (const int own = own_version(saved); own != kNone) {
      // Where the caller gave no shape to follow, the value comes back wrapped, as it was saved.
      visit(
          target == kNone ? Place{emit(place, saved_node(saved), kNone, kNone, false), {}} : place,
          target, own);
    } else if (options_.per_rank == PerRankPolicy::All) {
      Node list;
      list.kind = NodeKind::List;
      const int result = emit(place, list, kNone, target, false);
      for (const int version : saved_tree_.children(saved)) {
        const int owner = manifest_->groups[saved_node(version).holders].front();
        visit({result, Key::of(owner)}, kNone, version);
      }
    } else if (options_.per_rank == PerRankPolicy::Skip || (same_world_ && target == kNone)) {
      keep(place, target);
    } else {
      out_.findings.errors.push_back(
          concat(saved_name(saved), " is PerRank state of ",
                 name_ranks(manifest_->groups[saved_node(saved).holders]), " in a world of ",
                 manifest_->world_size,
                 same_world_ ? ", and other ranks ask for it" : ", and the world size has changed",
                 R"(; pass per_rank="skip" to leave it, or per_rank="all" for a list by rank)"));
    }
  }

  void visit_container(const Place& place, int target, int saved) {
    const int result = emit(place, target_node(target), kNone, target, true);
    const Fit fit = target_->fits[target];
    std::unordered_map<std::string_view, int> unmatched = unmatched_by_text(target, saved);
    // To leave out a top-level entry is to choose among subtrees, unless the top level is itself
    // a model's flat state dict.
    const bool is_flat = std::ranges::any_of(target_tree_.children(target), [&](int child) {
      return target_node(child).kind == NodeKind::Tensor;
    });
    const bool chooses = target == 0 && target_node(target).kind == NodeKind::Mapping;
    for (const int child : saved_tree_.children(saved)) {
      const Key& key = saved_node(child).key;
      const int wanted = target_tree_.child(target, key);
      if (const auto alike = unmatched.find(key.text);
          wanted == kNone && alike != unmatched.end()) {
        alike_.insert(alike->second);
        visit({result, target_node(alike->second).key}, alike->second, child);
        unmatched.erase(alike);
      } else if (wanted != kNone || (fit != Fit::Exact && is_handed(saved, child))) {
        visit({result, wanted == kNone ? key_among(target, key) : key}, wanted, child);
      } else if (!chooses || (is_flat && saved_node(child).kind == NodeKind::Tensor)) {
        list_leaves(child, out_.findings.passed_over);
      } else if (options_.lists_all) {
        list_leaves(child, out_.findings.not_chosen);
      }
    }
    if ((fit == Fit::Follows || fit == Fit::Replaced) && !options_.partial) return;
    for (const int child : target_tree_.children(target)) {
      const Key& key = target_node(child).key;
      if (saved_tree_.child(saved, key) == kNone && !alike_.contains(child)) {
        visit_unsaved({result, key}, child);
      }
    }
  }

  /// The target's children whose keys were not saved, by how those print. DCP stores all as text.
  [[nodiscard]] std::unordered_map<std::string_view, int> unmatched_by_text(int target,
                                                                            int saved) const {
    std::unordered_map<std::string_view, int> children;
    if (target_->fits[target] == Fit::Follows && manifest_->format == Format::Own) return children;
    for (const int child : target_tree_.children(target)) {
      const Key& key = target_node(child).key;
      if (saved_tree_.child(saved, key) == kNone) children.emplace(key.text, child);
    }
    return children;
  }

  void list_leaves(int saved, std::vector<int>& leaves) const {
    if (saved_node(saved).is_left_out) return;
    if (!is_container(saved_node(saved).kind)) {
      leaves.push_back(saved);
      return;
    }
    for (const int child : saved_tree_.children(saved)) list_leaves(child, leaves);
  }

  /// Nothing was saved under the same keys, but something may have been under the same dotted
  /// name: {"a.b": x} and {"a": {"b": x}} are one and the same to DCP.
  void visit_unsaved(const Place& place, int target) {
    const Node& node = target_node(target);
    const std::string name = dotted_name(target_->nodes, target);
    // An empty mapping leaves no trace in a stock checkpoint.
    const bool may_vanish = manifest_->format == Format::StockDcp;
    if (const int saved = saved_by_name(name); saved != kNone) {
      visit(place, target, saved);
    } else if (may_vanish && target_->fits[target] == Fit::Replaced && !options_.partial) {
      emit(place, node, kNone, target, true);
    } else if (is_container(node.kind) &&
               (options_.lenient || may_vanish || !target_tree_.children(target).empty())) {
      const int result = emit(place, node, kNone, target, true);
      for (const int child : target_tree_.children(target)) {
        visit_unsaved({result, target_node(child).key}, child);
      }
    } else {
      unsaved_.push_back(target);
      keep(place, target);
    }
  }

  int saved_by_name(const std::string& name) {
    if (by_name_.empty()) {
      // A name that two nodes share could give a tensor another's values, so it matches neither.
      std::vector<bool> in_version(manifest_->nodes.size());
      for (int saved = 1; saved < std::ssize(manifest_->nodes); ++saved) {
        const int parent = saved_node(saved).parent;
        in_version[saved] = in_version[parent] || has_versions(saved_node(parent).kind);
        if (in_version[saved]) continue;
        const auto [entry, is_new] = by_name_.emplace(dotted_name(manifest_->nodes, saved), saved);
        if (!is_new) entry->second = kNone;
      }
    }
    const auto found = by_name_.find(name);
    return found == by_name_.end() ? kNone : found->second;
  }

  [[nodiscard]] const char* way_around(int target) const {
    if (options_.lenient) return "; give it the saved shape, or leave it out";
    if (target_->fits[target] != Fit::Grows) {
      return "; give it the saved shape, or leave it out and pass partial=True";
    }
    return "; if its object takes any shape, put None in the object's place, and pass what comes "
           "back to its load_state_dict";
  }

  void visit_tensor(const Place& place, int target, int saved) {
    const Node& node = target_node(target);
    const auto complain = [&](const auto& stored, const auto& wanted, const char* way_out) {
      out_.findings.errors.push_back(concat(saved_name(saved), " is ", stored,
                                            " in the checkpoint but ", wanted, " here", way_out));
    };
    if (node.kind != saved_node(saved).kind) {
      complain(concat("a ", kind_name(saved_node(saved).kind)), concat("a ", kind_name(node.kind)),
               "; put None here to receive whatever was saved");
      return;
    }
    const int array = saved_node(saved).array;
    const LocalArray& local = target_->arrays[node.array];
    const DType& dtype = *manifest_->arrays[array].dtype;
    const std::string& saved_type = saved_node(saved).type;
    if (is_random_key(node.type) && is_random_key(saved_type) && node.type != saved_type) {
      complain("a key of " + saved_type, "of " + node.type, "; make it with the same impl=");
    } else if (local.shape != manifest_->layout_of(array).shape) {
      complain("of shape " + shape_text(manifest_->layout_of(array).shape),
               "of shape " + shape_text(local.shape), way_around(target));
    } else if (local.dtype != &dtype && !options_.cast) {
      if (options_.lenient) {
        out_.findings.cast.push_back(
            concat(saved_name(saved), " from ", dtype.name, " to ", local.dtype->name));
      } else {
        const bool may_be_narrowed = node.type == "jax" && dtype.size >= 8 &&
                                     dtype.kind == local.dtype->kind &&
                                     dtype.size == 2 * local.dtype->size;
        complain(dtype.name, local.dtype->name,
                 may_be_narrowed ? "; JAX narrows it while its 64-bit mode is off, so set "
                                   "jax_enable_x64, or pass cast=True to convert it"
                                 : "; pass cast=True to convert it");
      }
    }
    if (local.dtype != &dtype && !can_cast(dtype, *local.dtype)) {
      complain(dtype.name, local.dtype->name, ", and shardkeep has no cast between these");
    }
    emit(place, node, array, target, true);
  }

  const Manifest* manifest_;
  const State* target_;
  TreeIndex saved_tree_;
  TreeIndex target_tree_;
  int rank_;
  bool same_world_;
  bool is_rearranged_;
  bool hands_all_;
  MatchOptions options_;
  std::unordered_map<std::string, int> by_name_;
  std::unordered_set<int> alike_;  // targets that were matched by the text of their key
  std::vector<int> unsaved_;
  Match out_;
};

}  // namespace

Match match_state(const Manifest& manifest, const State& target, const Loader& loader,
                  const MatchOptions& options) {
  return Matcher(manifest, target, loader, options).run();
}

}  // namespace shardkeep
