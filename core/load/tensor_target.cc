// Pairs the tensors of a State with the stored arrays that the match has found for them.
#include "load/tensor_target.h"

#include "base/advice.h"
#include "transfer/read_errors.h"

namespace shardkeep {

const State& TensorTarget::describe(Checkpoint& checkpoint) {
  manifest_ = &checkpoint.manifest();
  return *state_;
}

LeafReceiver& TensorTarget::accept(std::vector<ResultNode> result, const MatchReport& report) {
  if (!report.missing.empty()) {
    fail({.code = ErrorCode::Mismatch, .key = report.missing.front()}, "the checkpoint lacks ",
         short_list(report.missing), advice(Advice::Rename));
  }
  destinations_ = {};
  for (const ResultNode& one : result) {
    if (one.node.kind != NodeKind::Tensor || !one.in_place) continue;
    destinations_.arrays.push_back(state_->arrays[state_->nodes[one.target].array]);
    destinations_.sources.push_back(one.node.array);
  }
  return *this;
}

TensorReads TensorTarget::plan_tensors(const std::vector<std::vector<Overlap>>& overlaps) {
  for (const std::vector<Overlap>& of_tensor : overlaps) {
    if (of_tensor.empty()) continue;
    const std::string name = manifest_->array_names()[of_tensor.front().id.array];
    fail({.code = ErrorCode::Unsupported, .key = unquoted_key(name)}, name,
         " was saved as a subclass of torch.Tensor, which only Python can load");
  }
  return {.elements = std::move(destinations_), .stager = stager_};
}

}  // namespace shardkeep
