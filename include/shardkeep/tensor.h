// What a rank holds. These only describe memory, which stays the caller's.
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
  /// Its first element. A save only reads through it. It may be null if a size is 0.
  void* data = nullptr;
  /// In bytes. If it is empty, the elements are packed in row-major order.
  std::vector<std::int64_t> strides = {};
};

struct Tensor {
  /// As NumPy and torch name it: "float32", "bfloat16", "int64", "bool" and so on.
  std::string dtype = {};
  /// Of the whole tensor. Empty for a single number.
  std::vector<std::int64_t> shape = {};
  /// This rank's: none, or any number. Ranks may hold the same box, with the same values.
  std::vector<Shard> shards = {};
};

/// By name, in UTF-8. "model.w" is also what Python saves and loads as {"model": {"w": ...}}.
using Tensors = std::map<std::string, Tensor>;

}  // namespace shardkeep
