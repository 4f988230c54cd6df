#include "tools/convert/recorded_layout.h"

#include <algorithm>
#include <map>
#include <set>

#include "base/contains.h"
#include "base/error.h"

namespace shardkeep {
namespace {

/// One application of a record. Its arguments must outlive it, and run() may be called once.
class RecordedLayout {
 public:
  RecordedLayout(ExportPlan& plan, Manifest& manifest, const DType* dtype)
      : plan_(&plan), record_(plan.record.get()), manifest_(&manifest), dtype_(dtype) {
    nodes_.push_back({});
    for (int i = 1; i < std::ssize(plan.nodes); ++i) {
      if (is_leaf(plan.nodes[i].kind)) leaves_.emplace(dotted_name(plan.nodes, i), plan.nodes[i]);
    }
    for (const ModelRecord::Input& input : record_->inputs) {
      const auto found = leaves_.find(input.name);
      const bool is_there = found != leaves_.end() && found->second.kind == NodeKind::Tensor;
      arrays_.push_back(is_there ? found->second.array : kNone);
      recorded_.insert(input.name);
      is_as_recorded_ = is_as_recorded_ && is_there && shape_of(arrays_.back()) == input.shape;
    }
  }

  void run() {
    keep_float32();
    for (const auto& [name, tensor] : record_->outputs) add_output(name, tensor);
    for (int i = 0; i < std::ssize(arrays_); ++i) check_tie(i);
    std::vector<std::string> strays;
    for (const auto& [name, node] : leaves_) {
      if (recorded_.contains(name) && !misfits_.contains(name)) continue;
      add(name, node);
      if (node.kind == NodeKind::Tensor) strays.push_back(name);
    }
    if (!strays.empty()) report(strays);
    plan_->nodes = std::move(nodes_);
    plan_->is_as_recorded = is_as_recorded_ && strays.empty();
  }

 private:
  [[nodiscard]] const Dims& shape_of(int array) const { return manifest_->layout_of(array).shape; }

  void keep_float32() {
    for (std::size_t i = 0; i < arrays_.size(); ++i) {
      if (arrays_[i] != kNone && dtype_ != nullptr && plan_->dtypes[arrays_[i]] == dtype_ &&
          contains(record_->inputs[i].float32_under, std::string(dtype_->name))) {
        plan_->dtypes[arrays_[i]] = &dtype_named("float32");
      }
    }
  }

  void add(const std::string& name, Node node) {
    node.parent = 0;
    node.key = Key::of(name);
    nodes_.push_back(std::move(node));
  }

  void add_output(const std::string& name, MappedTensor tensor) {
    const std::vector<int> inputs = tensor.arrays();
    const int whole = tensor.whole_array();
    if (inputs.empty()) {  // it has no elements, and so the record does not tell its source
      if (leaves_.contains(name)) add(name, leaves_.at(name));
      return;
    }
    const std::string& first = record_->inputs[inputs.front()].name;
    if (whole != kNone && tensor.shape == record_->inputs[whole].shape) {
      if (arrays_[whole] != kNone) add(name, leaves_.at(first));
      return;
    }
    const auto fits = [&](int input) {
      const int array = arrays_[input];
      return array != kNone && !manifest_->arrays[array].mapped &&
             shape_of(array) == record_->inputs[input].shape;
    };
    if (!std::ranges::all_of(inputs, fits)) {
      for (const int input : inputs) misfits_.insert(record_->inputs[input].name);
      return;
    }
    for (MappedPart& part : tensor.parts) {
      if (part.array != kNone) part.array = arrays_[part.array];
    }
    Node node = leaves_.at(first);
    tensor.dtype = manifest_->arrays[node.array].dtype;
    const DType* written_as = plan_->dtypes[node.array];
    node.array = manifest_->add_mapped(std::move(tensor));
    plan_->dtypes.resize(manifest_->arrays.size());
    plan_->dtypes[node.array] = written_as;
    add(name, std::move(node));
  }

  /// A tensor that the folder leaves out is written after all, unless it is still tied.
  void check_tie(int position) {
    const ModelRecord::Input& input = record_->inputs[position];
    if (input.tied_to == kNone || arrays_[position] == kNone) return;
    if (arrays_[position] == arrays_[input.tied_to]) {
      plan_->aliases.emplace(input.name, record_->inputs[input.tied_to].name);
    } else {
      misfits_.insert(input.name);
    }
  }

  /// Throws or warns about tensors that keep the names and shapes that they have in memory.
  void report(const std::vector<std::string>& strays) {
    std::set<std::string_view> input_names;
    for (const ModelRecord::Input& input : record_->inputs) input_names.insert(input.name);
    bool is_converted = false;
    bool is_ambiguous = record_->is_adapter;
    for (const auto& [name, tensor] : record_->outputs) {
      if (tensor.whole_array() != kNone || tensor.parts.empty()) continue;
      is_converted = true;
      is_ambiguous = is_ambiguous || input_names.contains(name);
    }
    if (is_ambiguous) {
      fail({.code = ErrorCode::Mismatch, .key = strays.front()}, in_quotes(strays.front()),
           " is not as the model had it when it was saved, so its layout in a folder is not known; "
           "load the checkpoint into the model, and export that");
    }
    if (!is_converted) return;
    std::vector<std::string> quoted(strays.size());
    std::ranges::transform(strays, quoted.begin(), in_quotes);
    plan_->warnings.push_back(concat("the record of the model does not fit ", short_list(quoted),
                                     ", so each keeps the layout that it has in memory"));
  }

  ExportPlan* plan_;
  const ModelRecord* record_;
  Manifest* manifest_;
  const DType* dtype_;
  std::map<std::string, Node> leaves_;
  /// For each input of the record, its array in the plan, or kNone.
  std::vector<int> arrays_;
  /// The names of the inputs.
  std::set<std::string> recorded_;
  /// The names of the inputs that the record cannot be applied to.
  std::set<std::string> misfits_;
  bool is_as_recorded_ = true;
  std::vector<Node> nodes_;
};

}  // namespace

void apply_recorded_layout(ExportPlan& plan, Manifest& manifest, const DType* dtype) {
  if (!plan.record->refusal.empty()) {
    fail(ErrorCode::Unsupported,
         "the layout of this model's folder is not known: ", plan.record->refusal);
  }
  RecordedLayout(plan, manifest, dtype).run();
}

}  // namespace shardkeep
