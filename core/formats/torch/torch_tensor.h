// What torch's pickle of a tensor says about it.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "formats/torch/pickle.h"
#include "manifest/placement.h"

namespace shardkeep {

/// A storage: the memory that tensors are views of. A pickle refers to it by a persistent id.
struct TorchStorage {
  std::string key;
  const DType* dtype = nullptr;
  std::int64_t bytes = 0;

  /// Parses a persistent id, which is ("storage", its class, key, device, number of elements).
  static TorchStorage of(const PickleObject& persistent_id);
};

/// A tensor in a pickle.
struct TorchTensor {
  Dims shape;
  /// How it lies in its storage. For a subclass that wraps other tensors, only the dtype is set.
  Arrangement elements;
  /// Nothing for such a subclass. Otherwise all elements lie within it.
  std::optional<TorchStorage> storage;

  /// The tensor that `object` is. Nothing for any other object, for sparse, quantized and meta
  /// tensors, and for unknown dtypes. Throws ErrorCode::Damaged if it does not fit its storage.
  static std::optional<TorchTensor> of(const PickleObject& object);
};

/// The dtype of a class such as FloatStorage.
const DType& storage_dtype(std::string_view class_name);

}  // namespace shardkeep
