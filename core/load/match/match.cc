#include "load/match/match.h"

#include <algorithm>
#include <unordered_map>
#include <unordered_set>
#include <utility>

#include "base/advice.h"
#include "base/error.h"
#include "geometry/cast.h"
#include "load/match/wrappers.h"
#include "manifest/file_names.h"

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
        loader_(&loader),
        hands_all_(!same_world_ || loader.changes.has_moved_keys || target.nodes.empty()),
        options_(options) {
    out_.asked.resize(manifest.nodes.size());
    out_.claimed.resize(manifest.nodes.size());
    out_.counterparts.assign(target.nodes.size(), kNone);
  }

  Match run() {
    visit({kNone, {}}, target_->nodes.empty() ? kNone : 0, 0);
    list_missing();
    // To read another rank's tensor besides its own is no sign that anything has moved.
    out_.changes.has_moved_tensors = out_.changes.has_moved_tensors && gives_up_a_tensor();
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

  /// Whether this rank saved a tensor that it no longer asks for.
  [[nodiscard]] bool gives_up_a_tensor() const {
    for (int saved = 1; saved < std::ssize(manifest_->nodes); ++saved) {
      const Node& node = saved_node(saved);
      const bool is_given_up = !out_.asked[saved] && !node.is_left_out &&
                               !has_versions(saved_node(node.parent).kind) &&
                               out_.asked[node.parent] && manifest_->is_held_by(saved, rank_);
      // A top-level subtree that all ranks saved may just be left out.
      const bool is_of_all =
          is_given_up && std::ssize(manifest_->holder_sets[node.holders]) == manifest_->world_size;
      if (is_given_up && !is_of_all && holds_tensor(manifest_->nodes, saved_tree_, saved))
        return true;
    }
    return false;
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
      out_.findings.misses_more_than_moments |= target_->fits[target] != Fit::Unsaved;
    }
  }

  /// Either of `target` and `saved` may be kNone. `replaced` is a target that gives way.
  void visit(const Place& place, int target, int saved, int replaced = kNone) {
    if (saved == kNone) {
      visit_unsaved(place, target);
      return;
    }
    if (target != kNone) out_.counterparts[target] = saved;
    const bool is_ignored = target != kNone && target_->fits[target] == Fit::Ignored;
    out_.findings.has_match |= is_ignored;
    if (saved_node(saved).is_left_out || is_ignored) {
      if (target != kNone) note_counterparts_below(target, saved);
      keep(place, target);
      return;
    }
    note_asked(target, saved);
    const auto moments = target_->parameter_of.find(target);
    const LocalArray* const outer = parameter_;
    if (moments != target_->parameter_of.end()) parameter_ = &array_of(moments->second);

    if (target != kNone && target_node(target).kind == NodeKind::PerRank) {
      visit({emit(place, target_node(target), kNone, target, true), {}},
            target_tree_.children(target).at(0), saved);
    } else if (saved_node(saved).kind == NodeKind::Differs) {
      visit_differing(place, target, saved, replaced);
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
    parameter_ = outer;
  }

  /// Weights that are left out still tell whose an optimizer's moments are.
  void note_counterparts_below(int target, int saved) {
    const std::vector<int> partners = pair_children(target, saved);
    for (std::size_t i = 0; i < partners.size(); ++i) {
      if (partners[i] == kNone) continue;
      const int child = target_tree_.children(target)[i];
      out_.counterparts[child] = partners[i];
      note_counterparts_below(child, partners[i]);
    }
  }

  void note_asked(int target, int saved) {
    out_.asked[saved] = true;
    out_.findings.has_match |= !is_container(saved_node(saved).kind);
    if (target == kNone) return;
    out_.claimed[saved] = true;
    if (!same_world_ || manifest_->is_held_by(saved, rank_)) return;
    out_.changes.has_moved_keys |= !hands_all_;
    out_.changes.has_moved_tensors |= !hands_all_ && target_node(target).kind == NodeKind::Tensor;
  }

  [[nodiscard]] const LocalArray& array_of(int target) const {
    return target_->arrays[target_node(target).array];
  }

  static bool holds_tensor(const std::vector<Node>& nodes, const TreeIndex& tree, int node) {
    return nodes[node].kind == NodeKind::Tensor ||
           std::ranges::any_of(tree.children(node),
                               [&](int child) { return holds_tensor(nodes, tree, child); });
  }

  /// Whether the target holds what may be a weight, as opposed to a counter or a random state.
  [[nodiscard]] bool holds_floats(int target) const {
    if (target_node(target).kind == NodeKind::Tensor) {
      return array_of(target).dtype->kind == DType::Kind::Float;
    }
    return std::ranges::any_of(target_tree_.children(target),
                               [&](int child) { return holds_floats(child); });
  }

  /// Whether the target is replaced by what was saved, and not filled.
  [[nodiscard]] bool gives_way(int target, int saved) const {
    const Node& node = target_node(target);
    const NodeKind saved_kind = saved_node(saved).kind;
    const Fit fit = target_->fits[target];
    const bool adapts = fit == Fit::Follows || fit == Fit::Replaced;
    if (node.kind == NodeKind::Tensor && saved_kind == NodeKind::Tensor) {
      const int array = saved_node(saved).array;
      const bool has_other_dtype =
          array_of(target).has_dtype && array_of(target).dtype != manifest_->arrays[array].dtype;
      return (adapts && array_of(target).shape != manifest_->layout_of(array).shape) ||
             (fit == Fit::Replaced && has_other_dtype && !options_.cast);
    }
    if (node.kind == saved_kind) return node.kind == NodeKind::Value;
    if (node.kind == NodeKind::Value || fit == Fit::Follows) return true;
    // Other formats do not keep the kinds of containers apart.
    if (fit == Fit::Replaced) {
      return !is_container(node.kind) || !is_container(saved_kind) ||
             manifest_->format == Format::Native;
    }
    if (saved_kind != NodeKind::Value) return false;
    // As for stock DCP. torch 2.3 and torch_xla also store a container without tensors as a value.
    if (options_.policy.lets_values_replace_entries) {
      return node.kind == NodeKind::Tensor || !holds_tensor(target_->nodes, target_tree_, target);
    }
    // DCP's rules, which the stand-in saves by, make values of tuples and NumPy arrays. A Stateful
    // object can take those as they come; anywhere else the caller's arrays would go unfilled.
    return fit == Fit::Grows && (node.kind == NodeKind::Tuple || node.kind == NodeKind::Tensor);
  }

  /// Whether this rank is to get just the parts of a version that it saved. Other parts of it may
  /// be another rank's, and so the ranks together would hold a blend.
  [[nodiscard]] bool is_cut_as_saved(int target, int version) const {
    if (saved_node(version).kind != NodeKind::Tensor) return true;
    const int array = saved_node(version).array;
    const Dims& shape = manifest_->layout_of(array).shape;
    const auto is_held = [&](const LocalArray& like) {
      std::vector<Box> boxes;
      for (const View& shard : like.shards) {
        if (!shard.box.empty()) boxes.push_back(shard.box);
      }
      return are_boxes_held(*manifest_, array, rank_, std::move(boxes));
    };
    // With another shape it is replaced whole, or refused.
    if (target != kNone && target_node(target).kind == NodeKind::Tensor &&
        array_of(target).shape == shape) {
      return is_held(array_of(target));
    }
    const bool is_like_parameter = parameter_ != nullptr && parameter_->shape == shape &&
                                   saved_node(version).note != kPlainNote;
    return is_like_parameter ? is_held(*parameter_)
                             : are_boxes_held(*manifest_, array, rank_, {Box::whole(shape)});
  }

  void visit_differing(const Place& place, int target, int saved, int replaced) {
    const Versions versions(*manifest_, saved_tree_, saved);
    const LayoutChanges& known = loader_->changes;
    int own = same_world_ ? versions.saved_by(rank_) : kNone;
    if (own != kNone && !is_cut_as_saved(target, own)) out_.changes.resharded.push_back(saved);
    if (std::ranges::binary_search(known.resharded, saved) ||
        (known.has_moved_tensors && versions.are_large())) {
      own = kNone;
    }
    const int chosen = own != kNone ? own : versions.substitute(options_.from_rank);
    if (chosen == kNone) {
      out_.findings.errors.push_back(versions.explain_choice(options_.from_rank));
      return;
    }
    if (own != kNone && known.has_moved_keys) out_.findings.by_number.push_back(saved_name(saved));
    const bool is_as_asked =
        options_.from_rank == kLowestRank ||
        (options_.from_rank && manifest_->is_held_by(chosen, *options_.from_rank));
    if (own == kNone && !is_as_asked) out_.findings.from_lowest_rank.push_back(saved_name(saved));
    // To take another rank's version is no sign that keys have moved.
    const bool before = std::exchange(hands_all_, hands_all_ || own == kNone);
    visit(place, target, chosen, replaced);
    hands_all_ = before;
    if (target != kNone && is_leaf(saved_node(chosen).kind)) out_.counterparts[target] = saved;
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

  /// The same for a container of the state. On another layout it takes the keys of all ranks, but
  /// for those that another rank's state has itself, as after a table has moved there.
  bool takes_unasked(int target, int saved, int child) {
    const Fit fit = target_->fits[target];
    if (fit == Fit::Exact || !is_handed(saved, child)) return false;
    const bool may_be_anothers =
        hands_all_ && (fit == Fit::Grows ||
                       (fit == Fit::Follows && holds_tensor(manifest_->nodes, saved_tree_, child)));
    if (!may_be_anothers || saved_node(saved).kind != NodeKind::Mapping) return true;
    out_.changes.has_handed_keys = true;
    return loader_->claimed.empty() || !loader_->claimed[child];
  }

  void build(const Place& place, int saved, int replaced) {
    const Node& node = saved_node(saved);
    const int result = emit(place, node, is_leaf(node.kind) ? node.array : kNone, replaced, false);
    out_.result[result].saved = saved;
    for (const int child : saved_tree_.children(saved)) {
      if (is_handed(saved, child)) visit({result, saved_node(child).key}, kNone, child);
    }
  }

  void visit_per_rank(const Place& place, int target, int saved) {
    const int own = same_world_ ? manifest_->version_of(saved_tree_.children(saved), rank_) : kNone;
    if (own != kNone) {
      if (loader_->changes.has_moved_keys) out_.findings.by_number.push_back(saved_name(saved));
      // Where the caller gave no shape to follow, the value comes back wrapped, as it was saved.
      visit(
          target == kNone ? Place{emit(place, saved_node(saved), kNone, kNone, false), {}} : place,
          target, own);
    } else if (options_.per_rank == PerRankPolicy::All) {
      Node list;
      list.kind = NodeKind::List;
      const int result = emit(place, list, kNone, target, false);
      for (const int version : saved_tree_.children(saved)) {
        const int owner = manifest_->holder_sets[saved_node(version).holders].front();
        visit({result, Key::of(owner)}, kNone, version);
      }
    } else if (options_.per_rank == PerRankPolicy::Skip || (same_world_ && target == kNone)) {
      if (options_.per_rank == PerRankPolicy::Skip) {
        out_.findings.skipped.push_back(dotted_name(manifest_->nodes, saved));
      }
      keep(place, target);
    } else {
      const bool may_skip = target == kNone || !holds_floats(target);
      out_.findings.errors.push_back(
          concat(saved_name(saved), " is PerRank state of ",
                 name_ranks(manifest_->holder_sets[saved_node(saved).holders]), " in a world of ",
                 manifest_->world_size,
                 same_world_ ? ", and other ranks ask for it" : ", and the world size has changed",
                 advice(may_skip ? Advice::SkipOrListPerRank : Advice::ListPerRank)));
    }
  }

  void visit_container(const Place& place, int target, int saved) {
    const int result = emit(place, target_node(target), kNone, target, true);
    const std::vector<int>& wanted = target_tree_.children(target);
    const std::vector<int> partners = pair_children(target, saved);
    std::unordered_map<int, int> wanted_by;
    for (std::size_t i = 0; i < wanted.size(); ++i) wanted_by.emplace(partners[i], wanted[i]);
    // To leave out a top-level entry is to choose among subtrees, unless the top level is itself
    // a model's flat state dict.
    const bool is_flat = std::ranges::any_of(
        wanted, [&](int child) { return target_node(child).kind == NodeKind::Tensor; });
    const bool chooses = target == 0 && target_node(target).kind == NodeKind::Mapping;
    for (const int child : saved_tree_.children(saved)) {
      if (const auto found = wanted_by.find(child); found != wanted_by.end()) {
        visit({result, target_node(found->second).key}, found->second, child);
      } else if (takes_unasked(target, saved, child)) {
        visit({result, key_among(target, saved_node(child).key)}, kNone, child);
      } else if (!chooses || (is_flat && saved_node(child).kind == NodeKind::Tensor)) {
        list_leaves(child, out_.findings.passed_over);
      } else if (options_.lists_all) {
        list_leaves(child, out_.findings.not_chosen);
      }
    }
    const Fit fit = target_->fits[target];
    if (fit == Fit::Replaced || (fit == Fit::Follows && !options_.ignores_missing)) return;
    for (std::size_t i = 0; i < wanted.size(); ++i) {
      if (partners[i] == kNone) visit_unsaved({result, target_node(wanted[i]).key}, wanted[i]);
    }
  }

  /// For each child of the target, its saved child or kNone. Keys that differ may yet print alike,
  /// as DCP stores all as text, or be the same but for wrappers.
  [[nodiscard]] std::vector<int> pair_children(int target, int saved) const {
    const std::vector<int>& wanted = target_tree_.children(target);
    std::vector<int> partners;
    partners.reserve(wanted.size());
    for (const int child : wanted) {
      const bool is_sought = target_->fits[child] != Fit::Unsaved;
      partners.push_back(is_sought ? saved_tree_.child(saved, target_node(child).key) : kNone);
    }
    const bool is_data =
        target_->fits[target] == Fit::Follows && manifest_->format == Format::Native;
    if (is_data || std::ranges::count(partners, kNone) == 0) return partners;

    // Keys that are not text, and have found their own, need not be told apart by their text.
    std::unordered_set<int> settled;
    std::vector<std::size_t> positions;
    std::vector<std::string_view> wanted_names;
    for (std::size_t i = 0; i < wanted.size(); ++i) {
      const Key& key = target_node(wanted[i]).key;
      if (partners[i] != kNone && key.kind != Key::Kind::Text) {
        settled.insert(partners[i]);
      } else if (target_->fits[wanted[i]] != Fit::Unsaved) {
        positions.push_back(i);
        wanted_names.emplace_back(key.text);
      }
    }
    std::vector<int> offered;
    std::vector<std::string_view> offered_names;
    for (const int child : saved_tree_.children(saved)) {
      if (settled.contains(child)) continue;
      offered.push_back(child);
      offered_names.emplace_back(saved_node(child).key.text);
    }
    if (has_twins(wanted_names) || has_twins(offered_names)) return partners;
    const std::vector<int> found = pair_names(wanted_names, offered_names);
    for (std::size_t i = 0; i < found.size(); ++i) {
      partners[positions[i]] = found[i] == kNone ? kNone : offered[found[i]];
    }
    return partners;
  }

  static bool has_twins(const std::vector<std::string_view>& names) {
    return std::unordered_set(names.begin(), names.end()).size() < names.size();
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
    const Fit fit = target_->fits[target];
    const int saved = fit == Fit::Unsaved ? kNone : saved_by_name(name);
    // Within one container, pair_children() has had the last word.
    if (saved != kNone && saved_node(saved).parent != out_.counterparts[node.parent]) {
      visit(place, target, saved);
    } else if (fit == Fit::IfSaved) {
      return;
    } else if (is_container(node.kind) && (options_.policy.ignores_empty_containers || may_vanish ||
                                           !target_tree_.children(target).empty())) {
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
    if (by_name_.empty()) index_names();
    if (const auto exact = by_name_.find(name); exact != by_name_.end()) return exact->second;
    const auto bare = by_bare_name_.find(without_wrappers(name));
    const bool is_free =
        bare != by_bare_name_.end() && bare->second != kNone && !out_.claimed[bare->second];
    return is_free ? bare->second : kNone;
  }

  /// A name that two nodes share could give a tensor another's values, so it matches neither.
  void index_names() {
    const auto add = [](auto& index, std::string name, int saved) {
      const auto [entry, is_new] = index.emplace(std::move(name), saved);
      if (!is_new) entry->second = kNone;
    };
    std::vector<bool> in_version(manifest_->nodes.size());
    for (int saved = 1; saved < std::ssize(manifest_->nodes); ++saved) {
      const int parent = saved_node(saved).parent;
      in_version[saved] = in_version[parent] || has_versions(saved_node(parent).kind);
      if (in_version[saved]) continue;
      std::string name = dotted_name(manifest_->nodes, saved);
      add(by_bare_name_, without_wrappers(name), saved);
      add(by_name_, std::move(name), saved);
    }
  }

  void visit_tensor(const Place& place, int target, int saved) {
    const Node& node = target_node(target);
    const auto complain = [&](const auto& stored, const auto& wanted, const std::string& way_out) {
      out_.findings.errors.push_back(concat(saved_name(saved), " is ", stored,
                                            " in the checkpoint but ", wanted, " here", way_out));
    };
    if (node.kind != saved_node(saved).kind) {
      complain(concat("a ", kind_name(saved_node(saved).kind)), concat("a ", kind_name(node.kind)),
               advice(Advice::ReceiveAnything));
      return;
    }
    const int array = saved_node(saved).array;
    const LocalArray& local = target_->arrays[node.array];
    manifest_->require_known_dtype(array);
    const DType& dtype = *manifest_->arrays[array].dtype;
    const bool has_other_dtype = local.has_dtype && local.dtype != &dtype;
    const std::string& saved_type = saved_node(saved).type;
    if (is_random_key(node.type) && is_random_key(saved_type) && node.type != saved_type) {
      complain("a key of " + saved_type, "of " + node.type, advice(Advice::SameKeyType));
    } else if (local.shape != manifest_->layout_of(array).shape) {
      complain("of shape " + shape_text(manifest_->layout_of(array).shape),
               "of shape " + shape_text(local.shape), "; give it the saved shape");
    } else if (has_other_dtype && !options_.cast) {
      if (options_.policy.framework_casts) {
        out_.findings.cast.push_back(
            concat(saved_name(saved), " from ", dtype.name, " to ", local.dtype->name));
      } else {
        const bool may_be_narrowed = node.type == "jax" && dtype.size >= 8 &&
                                     dtype.kind == local.dtype->kind &&
                                     dtype.size == 2 * local.dtype->size;
        complain(dtype.name, local.dtype->name,
                 advice(may_be_narrowed ? Advice::CastNarrowed : Advice::Cast));
      }
    }
    // For DCP's calls the framework casts, so that the result is stock's.
    if (has_other_dtype && !options_.policy.framework_casts && !can_cast(dtype, *local.dtype)) {
      complain(dtype.name, local.dtype->name, ", and shardkeep has no cast between these");
    }
    out_.result[emit(place, node, array, target, true)].saved = saved;
  }

  const Manifest* manifest_;
  const State* target_;
  TreeIndex saved_tree_;
  TreeIndex target_tree_;
  int rank_;
  bool same_world_;
  const Loader* loader_;
  bool hands_all_;
  MatchOptions options_;
  std::unordered_map<std::string, int> by_name_;
  std::unordered_map<std::string, int> by_bare_name_;
  /// The parameter whose moments are being matched, if any.
  const LocalArray* parameter_ = nullptr;
  std::vector<int> unsaved_;
  Match out_;
};

}  // namespace

Match match_state(const Manifest& manifest, const State& target, const Loader& loader,
                  const MatchOptions& options) {
  return Matcher(manifest, target, loader, options).run();
}

}  // namespace shardkeep
