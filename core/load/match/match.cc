// The match is one depth-first walk of the target and the saved tree together, which emits the tree
// that the load returns. At each pair of nodes, visit() takes the first case that applies:
//
//   the saved node is left out   keep: the target stays as it is
//   the target is a PerRank      step into the marker
//   the saved replicas differed  visit_differing: choose a version, and visit that
//   the saved node is a PerRank  visit_per_rank: visit this rank's value, or follow the policy
//   None for an empty record     keep
//   no target, or it is replaced build: make new objects from the saved subtree
//   both are containers          visit_container: pair their children, and visit each pair
//   anything else                check_tensor: a tensor to fill in place, or a mismatch
//
// A key of the target that finds no partner goes to visit_unsaved(), which seeks its dotted name
// elsewhere in the saved tree, and otherwise notes it as missing.
//
// The saved tree is the union of all ranks' states, and each node records which ranks held it. So
// the walk also decides whose keys a rank gets where its state does not spell them out, as in a new
// container, or in an object that takes more keys than it has. On the layout that saved, a rank
// gets back only the keys that it saved. On any other, it gets those of all ranks, but for the ones
// that another rank claims. LayoutChanges tells the two cases apart.
#include "load/match/match.h"

#include <algorithm>
#include <unordered_map>
#include <unordered_set>
#include <utility>

#include "base/advice.h"
#include "base/error.h"
#include "formats/format_table.h"
#include "load/match/compatibility.h"
#include "load/match/tree_pair.h"

namespace shardkeep {
namespace {

/// One match. Its arguments must outlive it, and run() may be called once.
class Matcher {
 public:
  Matcher(const Manifest& manifest, const State& target, const Loader& loader,
          const MatchOptions& options)
      : manifest_(&manifest),
        trees_(manifest, target),
        loader_(&loader),
        options_(options),
        is_same_world_(loader.world_size == manifest.world_size),
        takes_all_keys_(!is_same_world_ || loader.changes.has_moved_keys || target.nodes.empty()) {
    out_.asked.resize(manifest.nodes.size());
    out_.claimed.resize(manifest.nodes.size());
    out_.counterparts.assign(target.nodes.size(), kNone);
  }

  Match run() {
    visit({.parent = kNone}, trees_.state().nodes.empty() ? kNone : 0, 0);
    list_missing();
    // To read another rank's tensor besides its own is no sign that anything has moved.
    out_.changes.has_moved_tensors = out_.changes.has_moved_tensors && gives_up_a_tensor();
    return std::move(out_);
  }

 private:
  /// Where in the result a node goes.
  struct Place {
    int parent;
    Key key = {};
  };

  /// Matches one pair of nodes, and all below them. `target` may be kNone.
  void visit(const Place& place, int target, int saved) {
    const bool has_target = target != kNone;
    if (has_target) out_.counterparts[target] = saved;
    const NodeKind saved_kind = trees_.saved(saved).kind;
    const bool is_ignored = has_target && trees_.fit(target) == Fit::Ignored;
    out_.mismatches.has_match |= is_ignored;
    if (trees_.saved(saved).is_left_out || is_ignored) {
      if (has_target) note_counterparts_below(target, saved);
      keep(place, target);
      return;
    }
    note_asked(target, saved);
    const LocalArray* const outer_parameter = std::exchange(parameter_, parameter_at(target));

    if (has_target && trees_.target(target).kind == NodeKind::PerRank) {
      const int marker = emit(place, trees_.target(target), {.target = target, .in_place = true});
      visit({.parent = marker}, trees_.target_tree().children(target).at(0), saved);
    } else if (saved_kind == NodeKind::Differs) {
      visit_differing(place, target, saved);
    } else if (saved_kind == NodeKind::PerRank) {
      visit_per_rank(place, target, saved);
    } else if (has_target && is_empty_record_saved_as_none(target, saved)) {
      keep(place, target);
    } else if (!has_target || is_replaced(trees_, target, saved, options_)) {
      build(place, target, saved);
    } else if (is_container(trees_.target(target).kind) && is_container(saved_kind)) {
      visit_container(place, target, saved);
    } else {
      check_tensor(trees_, target, saved, options_, out_.mismatches);
      if (saved_kind == trees_.target(target).kind) {
        emit(place, trees_.target(target), {.target = target, .in_place = true, .saved = saved});
      }
    }
    parameter_ = outer_parameter;
  }

  /// Whether the target is a container without fields, such as Optax's EmptyState, and what was
  /// saved for it is a None that may stand for one.
  [[nodiscard]] bool is_empty_record_saved_as_none(int target, int saved) const {
    return trees_.saved(saved).note == kNoneOrEmptyNote &&
           is_container(trees_.target(target).kind) && trees_.fit(target) != Fit::Follows &&
           trees_.target_tree().children(target).empty();
  }

  /// Fills a container of the target in place. The saved children come first, in their order.
  void visit_container(const Place& place, int target, int saved) {
    const int result = emit(place, trees_.target(target), {.target = target, .in_place = true});
    const std::vector<int>& wanted = trees_.target_tree().children(target);
    const std::vector<int> partners = trees_.pair_children(target, saved);
    std::unordered_map<int, int> wanted_by;
    for (std::size_t i = 0; i < wanted.size(); ++i) wanted_by.emplace(partners[i], wanted[i]);
    // To leave out a top-level entry is to choose among subtrees, unless the top level is itself
    // a model's flat state dict.
    const bool is_flat = std::ranges::any_of(
        wanted, [&](int child) { return trees_.target(child).kind == NodeKind::Tensor; });
    const bool chooses = target == 0 && trees_.target(target).kind == NodeKind::Mapping;
    for (const int child : trees_.saved_tree().children(saved)) {
      if (const auto found = wanted_by.find(child); found != wanted_by.end()) {
        visit({.parent = result, .key = trees_.target(found->second).key}, found->second, child);
      } else if (takes_unasked(target, saved, child)) {
        visit({.parent = result, .key = trees_.key_in_target(target, child)}, kNone, child);
      } else if (!chooses || (is_flat && trees_.saved(child).kind == NodeKind::Tensor)) {
        list_leaves(child, out_.mismatches.passed_over);
      } else if (options_.lists_all) {
        list_leaves(child, out_.mismatches.not_chosen);
      }
    }
    // A container that becomes what was saved drops its other children, and so misses none.
    const Fit fit = trees_.fit(target);
    if (fit == Fit::Replaced || (fit == Fit::Follows && !options_.ignores_missing)) return;
    for (std::size_t i = 0; i < wanted.size(); ++i) {
      if (partners[i] != kNone) continue;
      visit_unsaved({.parent = result, .key = trees_.target(wanted[i]).key}, wanted[i]);
    }
  }

  /// Handles a node of the target whose key was not saved. Something may yet have been saved under
  /// the same dotted name: {"a.b": x} and {"a": {"b": x}} are one and the same to DCP.
  void visit_unsaved(const Place& place, int target) {
    const Node& node = trees_.target(target);
    const std::vector<int>& children = trees_.target_tree().children(target);
    const std::string name = dotted_name(trees_.state().nodes, target);
    const Fit fit = trees_.fit(target);
    const int saved = fit == Fit::Unsaved ? kNone : trees_.find_by_name(name, out_.claimed);
    // Within one container, pair_children() has already decided.
    if (saved != kNone && trees_.saved(saved).parent != out_.counterparts[node.parent]) {
      visit(place, target, saved);
      return;
    }
    if (fit == Fit::IfSaved) return;
    const bool may_be_empty = options_.policy.ignores_empty_containers ||
                              traits_of(manifest_->format).drops_empty_mappings;
    if (is_container(node.kind) && (may_be_empty || !children.empty())) {
      const int result = emit(place, node, {.target = target, .in_place = true});
      for (const int child : children) {
        visit_unsaved({.parent = result, .key = trees_.target(child).key}, child);
      }
    } else {
      unsaved_.push_back(target);
      keep(place, target);
    }
  }

  /// Chooses among the versions of replicas that differed. A rank takes the one that it saved if
  /// the layout is unchanged, and otherwise Versions::substitute().
  void visit_differing(const Place& place, int target, int saved) {
    const Versions versions(*manifest_, trees_.saved_tree(), saved);
    const LayoutChanges& known = loader_->changes;
    const FromRank& from_rank = options_.from_rank;
    int own = is_same_world_ ? versions.saved_by(loader_->rank) : kNone;
    if (own != kNone && !is_cut_as_saved(target, own)) out_.changes.resharded.push_back(saved);
    if (std::ranges::binary_search(known.resharded, saved) ||
        (known.has_moved_tensors && versions.are_large())) {
      own = kNone;
    }
    const int chosen = own != kNone ? own : versions.substitute(from_rank);
    if (chosen == kNone) {
      out_.mismatches.add_error(trees_.saved_name(saved), versions.explain_choice(from_rank));
      return;
    }
    const bool is_as_asked =
        from_rank == kLowestRank || (from_rank && manifest_->is_held_by(chosen, *from_rank));
    if (own != kNone) {
      note_taken_by_number(saved);
    } else if (!is_as_asked) {
      out_.mismatches.from_lowest_rank.push_back(in_quotes(trees_.saved_name(saved)));
    }
    // Another rank's version is taken whole, and is no sign that keys have moved.
    const bool before = std::exchange(takes_all_keys_, takes_all_keys_ || own == kNone);
    visit(place, target, chosen);
    takes_all_keys_ = before;
    if (target != kNone && is_leaf(trees_.saved(chosen).kind)) out_.counterparts[target] = saved;
  }

  /// Gives this rank its own value of saved PerRank state, or else follows the PerRankPolicy.
  void visit_per_rank(const Place& place, int target, int saved) {
    const std::vector<int>& versions = trees_.saved_tree().children(saved);
    const int own = is_same_world_ ? manifest_->version_of(versions, loader_->rank) : kNone;
    if (own != kNone) {
      note_taken_by_number(saved);
      // Where the caller gave no target to follow, the value comes back wrapped, as it was saved.
      visit(target == kNone ? Place{.parent = emit(place, trees_.saved(saved), {})} : place, target,
            own);
    } else if (options_.per_rank == PerRankPolicy::All) {
      const int list = emit(place, node_of(NodeKind::List), {.target = target});
      for (const int version : versions) {
        visit({.parent = list, .key = Key::of(holders_of(version).front())}, kNone, version);
      }
    } else if (options_.per_rank == PerRankPolicy::Skip) {
      out_.mismatches.skipped.push_back(trees_.saved_name(saved));
      keep(place, target);
    } else if (is_same_world_ && target == kNone) {
      keep(place, target);  // this rank neither saved it nor asks for it
    } else {
      // Skipping is not advised for what may be weights, which would stay as they were initialized.
      const bool may_skip = target == kNone || !holds_floats(target);
      const std::string name = trees_.saved_name(saved);
      out_.mismatches.add_error(
          name, concat(in_quotes(name), " is PerRank state of ", name_ranks(holders_of(saved)),
                       " in a world of ", manifest_->world_size, ", and ",
                       is_same_world_ ? "other ranks ask for it" : "the world size has changed",
                       advice(may_skip ? Advice::SkipOrListPerRank : Advice::ListPerRank)));
    }
  }

  /// Makes new objects from a saved subtree. They replace `target`, unless that is kNone.
  void build(const Place& place, int target, int saved) {
    const bool is_wildcard = target != kNone && trees_.fit(target) == Fit::TakesAll;
    const bool before = std::exchange(takes_all_keys_, takes_all_keys_ || is_wildcard);
    const int result = emit(place, trees_.saved(saved), {.target = target, .saved = saved});
    for (const int child : trees_.saved_tree().children(saved)) {
      if (!is_for_this_rank(saved, child)) continue;
      visit({.parent = result, .key = trees_.saved(child).key}, kNone, child);
    }
    takes_all_keys_ = before;
  }

  /// Leaves the target as it is. Without a target, only the root needs a node in the result.
  void keep(const Place& place, int target) {
    if (target == kNone && place.parent != kNone) return;
    emit(place, node_of(NodeKind::Value), {.target = target, .in_place = true});
  }

  /// Appends `result`, with the kind and the type of `like`, and returns its number.
  int emit(const Place& place, const Node& like, ResultNode result) {
    result.node.parent = place.parent;
    result.node.key = place.key;
    result.node.kind = like.kind;
    result.node.type = like.type;
    if (result.saved != kNone && is_leaf(like.kind)) {
      result.node.array = trees_.saved(result.saved).array;
    }
    out_.result.push_back(std::move(result));
    return static_cast<int>(out_.result.size()) - 1;
  }

  static Node node_of(NodeKind kind) {
    Node node;
    node.kind = kind;
    return node;
  }

  // Whose keys this rank gets.

  [[nodiscard]] const Ranks& holders_of(int saved) const {
    return manifest_->holder_sets[trees_.saved(saved).holders];
  }

  [[nodiscard]] bool has_saved(int saved) const {
    return manifest_->is_held_by(saved, loader_->rank);
  }

  /// Whether this rank may get a saved child that its state does not name. A rank that comes back
  /// as it was gets what it saved in the container, and not also what only other ranks did.
  [[nodiscard]] bool is_for_this_rank(int saved, int child) const {
    return takes_all_keys_ || !has_saved(saved) || has_saved(child);
  }

  /// Whether a container of the target takes a saved child that it lacks. On another layout it
  /// leaves those that another rank's state has itself, as after an embedding table has moved.
  bool takes_unasked(int target, int saved, int child) {
    const Fit fit = trees_.fit(target);
    if (fit == Fit::Exact || !is_for_this_rank(saved, child)) return false;
    const bool may_be_anothers =
        takes_all_keys_ && trees_.saved(saved).kind == NodeKind::Mapping &&
        (fit == Fit::Grows ||
         (fit == Fit::Follows && holds_tensor(manifest_->nodes, trees_.saved_tree(), child)));
    if (!may_be_anothers) return true;
    out_.changes.has_handed_keys = true;
    return loader_->claimed.empty() || !loader_->claimed[child];
  }

  // What the walk shows of the layout.

  /// Records that this rank takes `saved`, and whether that shows a key to have moved here.
  void note_asked(int target, int saved) {
    out_.asked[saved] = true;
    out_.mismatches.has_match |= !is_container(trees_.saved(saved).kind);
    if (target == kNone) return;
    out_.claimed[saved] = true;
    if (takes_all_keys_ || has_saved(saved)) return;
    out_.changes.has_moved_keys = true;
    out_.changes.has_moved_tensors |= trees_.target(target).kind == NodeKind::Tensor;
  }

  /// Records that this rank gets the version of its number, which is doubtful if keys have moved.
  void note_taken_by_number(int saved) {
    if (!loader_->changes.has_moved_keys) return;
    out_.mismatches.by_number.push_back(in_quotes(trees_.saved_name(saved)));
  }

  /// Pairs the nodes of a subtree that is not loaded. Weights that are left out still tell whose an
  /// optimizer's moments are.
  void note_counterparts_below(int target, int saved) {
    const std::vector<int> partners = trees_.pair_children(target, saved);
    for (std::size_t i = 0; i < partners.size(); ++i) {
      if (partners[i] == kNone) continue;
      const int child = trees_.target_tree().children(target)[i];
      out_.counterparts[child] = partners[i];
      note_counterparts_below(child, partners[i]);
    }
  }

  /// Whether this rank saved a tensor that it no longer asks for. Requires the finished walk.
  [[nodiscard]] bool gives_up_a_tensor() const {
    for (int saved = 1; saved < std::ssize(manifest_->nodes); ++saved) {
      const Node& node = trees_.saved(saved);
      const bool is_given_up = !out_.asked[saved] && out_.asked[node.parent] && !node.is_left_out &&
                               !has_versions(trees_.saved(node.parent).kind) && has_saved(saved);
      // What all ranks saved belongs to no stage, and the state may just have left it out.
      if (is_given_up && std::ssize(holders_of(saved)) != manifest_->world_size &&
          holds_tensor(manifest_->nodes, trees_.saved_tree(), saved)) {
        return true;
      }
    }
    return false;
  }

  /// Whether this rank is to get just the parts of a version that it saved. Other parts of it may
  /// be another rank's, and so the ranks together would hold a blend of versions.
  [[nodiscard]] bool is_cut_as_saved(int target, int version) const {
    const Node& node = trees_.saved(version);
    if (node.kind != NodeKind::Tensor) return true;
    const Dims& shape = manifest_->layout_of(node.array).shape;
    // A target of another shape is replaced or refused. A new tensor is whole, unless it is a
    // moment, which is sharded like its parameter.
    const LocalArray* cut_like = nullptr;
    if (target != kNone && trees_.target(target).kind == NodeKind::Tensor &&
        trees_.array_of(target).shape == shape) {
      cut_like = &trees_.array_of(target);
    } else if (parameter_ != nullptr && parameter_->shape == shape && node.note != kPlainNote) {
      cut_like = parameter_;
    } else {
      return are_boxes_held(*manifest_, node.array, loader_->rank, {Box::whole(shape)});
    }
    std::vector<Box> boxes;
    for (const View& shard : cut_like->shards) {
      if (!shard.box.empty()) boxes.push_back(shard.box);
    }
    return are_boxes_held(*manifest_, node.array, loader_->rank, std::move(boxes));
  }

  /// The parameter whose moments lie at `target`, or else the one that the walk is within.
  [[nodiscard]] const LocalArray* parameter_at(int target) const {
    const auto found = trees_.state().parameter_of.find(target);
    return found == trees_.state().parameter_of.end() ? parameter_
                                                      : &trees_.array_of(found->second);
  }

  // What is left unmatched.

  /// Appends the leaves at or below `saved` that no selection has left out.
  void list_leaves(int saved, std::vector<int>& leaves) const {
    if (trees_.saved(saved).is_left_out) return;
    if (!is_container(trees_.saved(saved).kind)) {
      leaves.push_back(saved);
      return;
    }
    for (const int child : trees_.saved_tree().children(saved)) list_leaves(child, leaves);
  }

  /// Reports the unsaved nodes as missing, but for a tensor that is filled under another name:
  /// exports keep only one of a tied pair.
  void list_missing() {
    if (unsaved_.empty()) return;
    const auto identity_of = [&](int target) {
      const bool is_tensor = trees_.target(target).kind == NodeKind::Tensor;
      return is_tensor ? trees_.array_of(target).identity() : "";
    };
    std::unordered_set<std::string> filled;
    for (const ResultNode& result : out_.result) {
      if (result.in_place && result.node.array != kNone) filled.insert(identity_of(result.target));
    }
    filled.erase("");
    for (const int target : unsaved_) {
      if (filled.contains(identity_of(target))) continue;
      out_.mismatches.missing.push_back(dotted_name(trees_.state().nodes, target));
      out_.mismatches.misses_more_than_moments |= trees_.fit(target) != Fit::Unsaved;
    }
  }

  /// Whether the target holds what may be a weight, as opposed to a counter or a random state.
  [[nodiscard]] bool holds_floats(int target) const {
    if (trees_.target(target).kind == NodeKind::Tensor) {
      return trees_.array_of(target).dtype->kind == DType::Kind::Float;
    }
    return std::ranges::any_of(trees_.target_tree().children(target),
                               [&](int child) { return holds_floats(child); });
  }

  const Manifest* manifest_;
  TreePair trees_;
  const Loader* loader_;
  MatchOptions options_;
  bool is_same_world_;
  /// Whether the subtree being walked gives this rank the keys of all ranks, and not just its own.
  /// Always true at another world size.
  bool takes_all_keys_;
  /// The parameter whose moments are being walked, if any.
  const LocalArray* parameter_ = nullptr;
  /// The nodes of the target for which nothing was saved.
  std::vector<int> unsaved_;
  Match out_;
};

}  // namespace

Match match_state(const Manifest& manifest, const State& target, const Loader& loader,
                  const MatchOptions& options) {
  return Matcher(manifest, target, loader, options).run();
}

}  // namespace shardkeep
