#include "load/map/moments.h"

#include <algorithm>
#include <map>
#include <set>

#include "base/error.h"
#include "load/match/parameters.h"
#include "load/match/pattern.h"
#include "load/match/wrappers.h"

namespace shardkeep {
namespace {

constexpr const char* kLeaveOptimizerOut = "; leave the optimizer out, and start it afresh";

/// A leaf that was taken from one of several sources, which have to be equal.
struct Agreement {
  int node = kNone;
  std::pair<int, int> arrays;
};

/// Makes a leaf fail any load that asks for it. `why` completes the sentence "KEY ...".
void refuse(TreeEditor& editor, int node, const std::string& why) {
  const Node& leaf = editor.node(node);
  const bool is_tensor = leaf.kind == NodeKind::Tensor;
  const Dims shape = is_tensor ? editor.manifest().layout_of(leaf.array).shape : Dims{};
  const int array = editor.refused_array(shape, dtype_named("float32"), why + kLeaveOptimizerOut);
  editor.node(node).kind = NodeKind::Tensor;
  editor.node(node).array = array;
}

/// Carries the moments of one optimizer. Its arguments must outlive it.
class MomentCarrier {
 public:
  MomentCarrier(TreeEditor& editor, int optimizer, const WeightChange& change,
                std::vector<Agreement>& agreements)
      : editor_(&editor),
        change_(&change),
        agreements_(&agreements),
        optimizer_(optimizer),
        state_(editor.tree().child(optimizer, Key::of("state"))) {
    const std::string& note = editor.node(optimizer).note;
    if (note.starts_with(kOptimizerNote)) module_ = note.substr(kOptimizerNote.size());
    for (const WeightChange::After& weight : change.after) {
      if (is_just_renamed(*weight.tensor)) continue;
      for (const int array : weight.tensor->arrays()) moved_shapes_.insert(shape_of(array));
    }
  }

  void run() {
    if (state_ == kNone) {
      refuse_lookalikes(optimizer_);
      return;
    }
    find_entries();
    for (const WeightChange::After& weight : change_->after) add_entry(weight);
  }

 private:
  [[nodiscard]] const Dims& shape_of(int array) const {
    return editor_->manifest().layout_of(array).shape;
  }
  [[nodiscard]] bool is_just_renamed(const MappedTensor& tensor) const {
    return tensor.whole_array() != kNone && shape_of(tensor.whole_array()) == tensor.shape;
  }

  /// For state that is not known to belong to any one weight: refuses each tensor at or below
  /// `node` that has the shape of a weight whose elements the map has moved.
  void refuse_lookalikes(int node) {
    const Node& here = editor_->node(node);
    if (here.kind == NodeKind::Tensor && moved_shapes_.contains(shape_of(here.array))) {
      refuse(*editor_, node,
             "may belong to a weight that the layout map has changed, but the checkpoint does not "
             "say to which");
    }
    for (const int child : editor_->tree().children(node)) refuse_lookalikes(child);
  }

  /// The name under which this optimizer would have saved the moments of a weight.
  [[nodiscard]] std::string moment_name(const WeightChange::Before& weight) const {
    const Node& node = editor_->node(weight.node);
    if (const auto former = FormerName::in_note(node.note))
      return module_ ? former->dotted : former->key;
    return module_ ? weight.name : node.key.text;
  }

  /// Fills `entry_by_array_`, and drops the entries of the weights that have changed.
  void find_entries() {
    std::map<std::string, std::vector<const WeightChange::Before*>> weights;
    for (const WeightChange::Before& one : change_->before)
      weights[moment_name(one)].push_back(&one);
    std::vector<std::string_view> weight_names;
    weight_names.reserve(weights.size());
    for (const auto& [name, namesakes] : weights) weight_names.emplace_back(name);

    const std::vector<int>& entries = editor_->tree().children(state_);
    std::vector<std::string> names;
    names.reserve(entries.size());
    for (const int entry : entries)
      names.push_back(join_names(module_.value_or(""), editor_->node(entry).key.text));
    const std::vector<int> partners = pair_names({names.begin(), names.end()}, weight_names);
    for (std::size_t i = 0; i < entries.size(); ++i) {
      const bool has_name = editor_->node(entries[i]).key.kind == Key::Kind::Text;
      if (!has_name || partners[i] == kNone) {
        refuse_lookalikes(entries[i]);
        continue;
      }
      take_entry(entries[i], weights.at(std::string(weight_names[partners[i]])));
    }
  }

  void take_entry(int entry, const std::vector<const WeightChange::Before*>& weights) {
    const bool stays = std::ranges::all_of(weights, &WeightChange::Before::is_unchanged);
    if (stays) claim_below(entry);
    if (weights.size() > 1) {
      if (!stays) refuse_lookalikes(entry);
      return;
    }
    entry_by_array_[weights.front()->array] = entry;
    if (!stays) editor_->drop(entry);
  }

  void claim_below(int node) {
    if (editor_->node(node).array != kNone) editor_->claim(editor_->node(node).array);
    for (const int child : editor_->tree().children(node)) claim_below(child);
  }

  /// The key of a new weight's entry. If the weight's name does not lead to it, a note does.
  std::string key_for(const WeightChange::After& weight) {
    Node& node = editor_->node(weight.node);
    if (FormerName::in_note(node.note)) node.note.clear();
    if (!module_) return node.key.text;
    if (module_->empty()) return without_wrappers(weight.name);
    if (weight.name.starts_with(*module_ + "."))
      return without_wrappers(weight.name.substr(module_->size() + 1));
    node.note =
        FormerName{.dotted = join_names(*module_, weight.name), .key = weight.name}.to_note();
    return weight.name;
  }

  void add_entry(const WeightChange::After& weight) {
    std::vector<int> sources;
    std::vector<std::string> listed;
    for (const int array : weight.tensor->arrays()) {
      const auto found = entry_by_array_.find(array);
      sources.push_back(found == entry_by_array_.end() ? kNone : found->second);
      if (sources.back() == kNone) continue;
      const Node& entry = editor_->node(sources.back());
      const auto keys = listed_keys_in_note(entry.note).value_or(std::vector{entry.key.text});
      listed.insert(listed.end(), keys.begin(), keys.end());
    }
    if (listed.empty()) return;
    const int entry = add_mapped(state_, Key::of(key_for(weight)), sources, *weight.tensor);
    editor_->node(entry).note = note_of_listed_keys(listed);
  }

  /// Adds what corresponds to `sources`, which has a node for each of the weight's arrays. One that
  /// is kNone lacks what the others have.
  int add_mapped(int parent, const Key& key, const std::vector<int>& sources,
                 const MappedTensor& weight) {
    const int first = *std::ranges::find_if(sources, [](int one) { return one != kNone; });
    const NodeKind kind = editor_->node(first).kind;
    const int added = editor_->add(parent, key, editor_->node(first));
    const auto is_alike = [&](int one) {
      return one != kNone && editor_->node(one).kind == kind &&
             editor_->tree().children(one).size() == editor_->tree().children(first).size();
    };
    if (!std::ranges::all_of(sources, is_alike) || has_versions(kind)) {
      editor_->node(added).kind = NodeKind::Value;
      refuse(*editor_, added, "cannot be mapped, as its sources were not saved alike");
    } else if (is_container(kind)) {
      add_children(added, sources, weight);
    } else {
      map_leaf(added, sources, weight);
    }
    return added;
  }

  void add_children(int container, const std::vector<int>& sources, const MappedTensor& weight) {
    // The editor adds only to mappings.
    const NodeKind kind = std::exchange(editor_->node(container).kind, NodeKind::Mapping);
    editor_->node(container).array = kNone;
    for (const int child : editor_->tree().children(sources.front())) {
      const Key key = editor_->node(child).key;
      std::vector<int> children = sources;
      for (int& one : children) one = editor_->tree().child(one, key);
      add_mapped(container, key, children, weight);
    }
    editor_->node(container).kind = kind;
  }

  void map_leaf(int leaf, const std::vector<int>& sources, const MappedTensor& weight) {
    const Manifest& manifest = editor_->manifest();
    const std::vector<int> arrays = weight.arrays();
    const int first = editor_->node(leaf).array;
    const bool is_value = editor_->node(leaf).kind == NodeKind::Value;
    std::map<int, int> moment_by_weight;
    bool is_elementwise = !is_value;
    for (std::size_t i = 0; i < sources.size(); ++i) {
      const int moment = moment_by_weight[arrays[i]] = editor_->node(sources[i]).array;
      is_elementwise = is_elementwise && shape_of(moment) == shape_of(arrays[i]) &&
                       !shape_of(moment).empty() &&
                       manifest.arrays[moment].dtype == manifest.arrays[first].dtype;
    }
    if (is_elementwise) {
      editor_->node(leaf).array =
          editor_->array_for(moment_like(weight, moment_by_weight, *manifest.arrays[first].dtype));
    } else if (is_value || shape_of(first).empty() || is_just_renamed(weight)) {
      if (!is_value) editor_->node(leaf).array = editor_->array_for(manifest.as_mapped(first, ""));
      for (const auto& [array, moment] : moment_by_weight) {
        if (moment != first) agreements_->push_back({.node = leaf, .arrays = {first, moment}});
      }
    } else {
      refuse(*editor_, leaf, "cannot be mapped, as it does not have the shape of its weight");
    }
  }

  static MappedTensor moment_like(MappedTensor weight, const std::map<int, int>& moment_by_weight,
                                  const DType& dtype) {
    weight.dtype = &dtype;
    for (MappedPart& part : weight.parts) {
      part.scaling.reset();
      if (part.kind == MappedPart::Kind::Stored) {
        part.array = moment_by_weight.at(part.array);
      } else {
        part.kind = MappedPart::Kind::Zeros;
      }
    }
    return weight;
  }

  TreeEditor* editor_;
  const WeightChange* change_;
  std::vector<Agreement>* agreements_;
  int optimizer_;
  int state_;
  /// The dotted name of the module that the entries' keys are within, if the save recorded it.
  std::optional<std::string> module_;
  /// The shapes of the stored weights whose elements the map has moved.
  std::set<Dims> moved_shapes_;
  std::map<int, int> entry_by_array_;
};

}  // namespace

void carry_moments(TreeEditor& editor, const std::vector<int>& optimizers,
                   const WeightChange& change, const ArrayComparer& compare) {
  std::vector<Agreement> agreements;
  for (int node = 0; node < std::ssize(optimizers); ++node) {
    if (optimizers[node] == node) MomentCarrier(editor, node, change, agreements).run();
  }
  std::vector<std::pair<int, int>> pairs(agreements.size());
  std::ranges::transform(agreements, pairs.begin(), &Agreement::arrays);
  const std::vector<bool> are_equal = compare(pairs);
  for (std::size_t i = 0; i < agreements.size(); ++i) {
    if (!are_equal[i])
      refuse(editor, agreements[i].node,
             "differs among the weights that the layout map has joined");
  }
}

}  // namespace shardkeep
