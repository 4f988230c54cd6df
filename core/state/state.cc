#include "state/state.h"

#include <algorithm>

#include "base/error.h"
#include "base/limits.h"
#include "base/wire.h"
#include "manifest/tree_budget.h"

namespace shardkeep {

bool LocalArray::holds_elements() const {
  return std::ranges::any_of(shards, [](const View& shard) { return !shard.box.empty(); });
}

std::string LocalArray::identity() const {
  // An address says nothing about an empty shard, as all of those may share one.
  if (!holds_elements() || (staged_bytes > 0 && device_identity.empty())) return "";
  wire::Encoder encoder;
  encoder.put(std::string(dtype->name));
  encoder.put(shape);
  encoder.put(device_identity);
  for (const View& shard : shards) {
    encoder.put(shard.box);
    if (staged_bytes > 0 || shard.box.empty()) continue;
    encoder.put(reinterpret_cast<std::uintptr_t>(shard.data));
    encoder.put(shard.strides);
  }
  return encoder.take();
}

void check_shards(const State& state) {
  TreeBudget budget;
  for (const Node& node : state.nodes) budget.add(node);
  for (int node = 0; node < std::ssize(state.nodes); ++node) {
    if (state.nodes[node].array == kNone) continue;
    const LocalArray& array = state.arrays.at(state.nodes[node].array);
    const auto refuse = [&](ErrorCode code, const auto&... finding) {
      const std::string key = dotted_name(state.nodes, node);
      fail({.code = code, .key = key}, in_quotes(key), finding...);
    };
    if (!is_valid_shape(array.shape)) {
      refuse(ErrorCode::Unsupported, " has the impossible shape ", shape_text(array.shape),
             "; a tensor has at most ", limits::kDimensions, " dimensions and no negative size");
    }
    if (state.nodes[node].kind != NodeKind::Tensor && array.shape.at(0) > limits::kValueBytes) {
      refuse(ErrorCode::Unsupported, " pickles to more than ", limits::kValueBytes,
             " bytes; store it as an array");
    }
    for (const View& shard : array.shards) {
      if (lies_within(shard.box, array.shape)) continue;
      refuse(ErrorCode::Usage, " has a shard of shape ", shape_text(shard.box.sizes), " at ",
             shape_text(shard.box.offsets), ", which does not fit its shape ",
             shape_text(array.shape), "; correct the offsets, and leave out any padding");
    }
  }
}

}  // namespace shardkeep
