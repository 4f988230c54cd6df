// How a rank describes the tensors that it holds. The memory stays the caller's.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

namespace shardkeep {

/// A box of a tensor, in host memory. Each list has a number for each axis.
struct Shard {
  std::vector<std::int64_t> offsets = {};
  std::vector<std::int64_t> sizes = {};
  /// The box's first element. A save never writes through it. It may be null if a size is 0.
  void* data = nullptr;
  /// The strides in bytes. Without any, the elements are packed in row-major order.
  std::vector<std::int64_t> strides = {};
};

/// A tensor, and the parts of it that this rank holds.
struct Tensor {
  /// As NumPy and torch name it: "float32", "bfloat16", "int64", "bool" and so on.
  std::string dtype = {};
  /// The shape of the whole tensor. Empty for a single number.
  std::vector<std::int64_t> shape = {};
  /// This rank's shards: none, or any number. Several ranks may hold the same box, as replicas.
  std::vector<Shard> shards = {};
};

/// Tensors by name, in UTF-8. "model.w" is also what Python saves and loads as {"model": {"w":
/// ...}}.
using Tensors = std::map<std::string, Tensor>;

}  // namespace shardkeep
