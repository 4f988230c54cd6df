// What torch's pickle of a tensor says about it.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "formats/torch/pickle.h"
#include "manifest/placement.h"

namespace shardkeep {

/// The memory that a persistent id stands for.
struct TorchStorage {
  std::string key;
  const DType* dtype = nullptr;
  std::int64_t bytes = 0;

  static TorchStorage of(const PickleObject& persistent_id);
};

struct TorchTensor {
  Dims shape;
  /// Of a subclass that wraps other tensors, only the dtype is set.
  Arrangement elements;
  /// Nothing for such a subclass. Otherwise all elements lie within it.
  std::optional<TorchStorage> storage;

  /// Nothing for any other object, for sparse, quantized and meta tensors, and for unknown dtypes.
  static std::optional<TorchTensor> of(const PickleObject& object);
};

/// For a class such as FloatStorage.
const DType& storage_dtype(std::string_view class_name);

/// For a global such as torch.float32. Throws if the dtype is unknown.
const DType& torch_dtype(const PickleObject& global);

}  // namespace shardkeep
