// Checks a caller's description of its memory, and makes views of that memory.
#include "describe.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <ranges>

#include "base/error.h"

namespace shardkeep {
namespace {

/// Whether a name is valid UTF-8, which the manifest's JSON requires.
bool is_utf8(const std::string& name) {
  try {
    return !nlohmann::json(name).dump().empty();
  } catch (const nlohmann::json::type_error&) {
    return false;
  }
}

/// Throws if a shard's elements overlap. For a save only a stride that is less than an element
/// counts, since a save may read one element several times, as in a broadcast.
void check_strides(const Shard& shard, const DType& dtype, bool for_load) {
  const auto is_too_short = [&](std::size_t axis) {
    const std::int64_t stride = std::abs(shard.strides[axis]);
    return shard.sizes[axis] > 1 && stride > 0 && stride < dtype.size;
  };
  if (for_load ? !has_distinct_elements(shard.sizes, shard.strides, dtype.size)
               : std::ranges::any_of(std::views::iota(std::size_t{0}, shard.sizes.size()),
                                     is_too_short)) {
    fail(ErrorCode::Usage, "a shard's elements overlap; its strides count bytes");
  }
}

View view_of(const Shard& shard, const Tensor& tensor, const DType& dtype, bool for_load) {
  const Box box{.offsets = shard.offsets, .sizes = shard.sizes};
  if (!lies_within(box, tensor.shape)) {
    fail(ErrorCode::Usage, "its shard of shape ", shape_text(box.sizes), " at ",
         shape_text(box.offsets), " does not fit its shape ", shape_text(tensor.shape),
         "; give an offset and a size for each axis");
  }
  if (shard.data == nullptr && !box.empty()) fail(ErrorCode::Usage, "a shard's data is null");
  View view = View::packed(box, dtype, static_cast<std::byte*>(shard.data));
  if (shard.strides.empty()) return view;
  if (shard.strides.size() != box.axes()) {
    fail(ErrorCode::Usage, "a shard needs a stride for each axis, or none");
  }
  if (!box.empty()) check_strides(shard, dtype, for_load);
  view.strides = shard.strides;
  return view;
}

LocalArray array_of(const Tensor& tensor, bool for_load) {
  const DType* dtype = find_dtype(tensor.dtype);
  if (dtype == nullptr) {
    fail(ErrorCode::Usage, in_quotes(tensor.dtype),
         " is no dtype; name it as NumPy does, such as float32");
  }
  if (!is_valid_shape(tensor.shape)) {
    fail(ErrorCode::Usage, "its shape ", shape_text(tensor.shape), " is impossible");
  }
  LocalArray array;
  array.dtype = dtype;
  array.shape = tensor.shape;
  for (const Shard& shard : tensor.shards) {
    array.shards.push_back(view_of(shard, tensor, *dtype, for_load));
  }
  return array;
}

}  // namespace

State state_of(const Tensors& tensors, bool for_load) {
  State state;
  state.nodes.emplace_back();  // the root
  for (const auto& [name, tensor] : tensors) {
    try {
      if (!is_utf8(name)) fail(ErrorCode::Usage, "its name is not UTF-8");
      state.arrays.push_back(array_of(tensor, for_load));
    } catch (const Error& error) {
      throw error.within(in_quotes(name) + ": ", name);
    }
    Node& node = state.nodes.emplace_back();
    node.parent = 0;
    node.key = Key::of(name);
    node.kind = NodeKind::Tensor;
    node.type = "c++";
    node.array = static_cast<int>(state.arrays.size()) - 1;
  }
  state.fits.resize(state.nodes.size(), Fit::Exact);
  return state;
}

}  // namespace shardkeep
