// torch pickles a tensor as a call of one of its _rebuild functions. This reads their arguments.
#include "formats/torch/torch_tensor.h"

#include <algorithm>
#include <array>

#include "base/budget.h"
#include "base/limits.h"

namespace shardkeep {
namespace {

using Kind = PickleObject::Kind;
using NamePair = std::pair<std::string_view, std::string_view>;

constexpr auto kStorageDTypes = std::to_array<NamePair>({
    {"FloatStorage", "float32"},
    {"DoubleStorage", "float64"},
    {"HalfStorage", "float16"},
    {"BFloat16Storage", "bfloat16"},
    {"LongStorage", "int64"},
    {"IntStorage", "int32"},
    {"ShortStorage", "int16"},
    {"CharStorage", "int8"},
    {"BoolStorage", "bool"},
    {"ComplexFloatStorage", "complex64"},
    {"ComplexDoubleStorage", "complex128"},
    {"QInt32Storage", "int32"},
});

/// Wrappers nest no deeper than a parameter around a subclass around a tensor from a device.
constexpr int kWrappers = 4;

void require_fit(bool holds) {
  if (!holds) fail_damaged("its pickle is damaged: a tensor does not fit its storage");
}

bool is_set(const PickleObject& flags, std::string_view name) {
  const PickleObject* flag = flags.find(name);
  return flag != nullptr && flag->number != 0;
}

/// Reads the arguments of _rebuild_tensor: storage, offset, shape and strides. Version 2 adds
/// requires_grad, hooks and flags. Version 3, which `names_dtype`, has the dtype before the flags.
TorchTensor plain_tensor(const PickleObject& arguments, bool names_dtype) {
  require_fit(arguments.item(0).kind == Kind::Persistent);
  const TorchStorage storage = TorchStorage::of(*arguments.item(0).arguments);
  const DType& dtype = names_dtype ? dtype_named(arguments.item(6).text) : *storage.dtype;
  TorchTensor tensor{
      .shape = arguments.item(2).integers(), .elements = {.dtype = &dtype}, .storage = storage};
  const Dims strides = arguments.item(3).integers();
  require_fit(is_valid_shape(tensor.shape) && strides.size() == tensor.shape.size());
  tensor.elements.strides.resize(strides.size());
  if (Box::whole(tensor.shape).empty()) return tensor;

  const std::int64_t first = arguments.item(1).integer();
  require_fit(0 <= first && first < storage.bytes / dtype.size);
  tensor.elements.start = first * dtype.size;
  // The last element must lie within the storage too. `room` is how many lie after the one so far.
  std::int64_t room = (storage.bytes / dtype.size) - first - 1;
  for (std::size_t axis = 0; axis < strides.size(); ++axis) {
    const std::int64_t steps = tensor.shape[axis] - 1;
    if (steps == 0) continue;  // its stride may be anything
    require_fit(0 <= strides[axis] && strides[axis] <= room / steps);
    room -= strides[axis] * steps;
    tensor.elements.strides[axis] = strides[axis] * dtype.size;
  }
  if (const std::size_t flags = names_dtype ? 7 : 6; flags < arguments.items.size()) {
    tensor.elements.is_conjugated = is_set(arguments.item(flags), "conj");
    tensor.elements.is_negated = is_set(arguments.item(flags), "neg");
  }
  return tensor;
}

/// The tensor that this call would make, if any. `depth` counts the wrappers around the call.
std::optional<TorchTensor> rebuilt_by(const PickleObject& function, const PickleObject& arguments,
                                      int depth) {
  const auto is = [&](std::string_view name) { return function.is_global("torch._utils", name); };
  if (depth > kWrappers) return std::nullopt;
  if (is("_rebuild_tensor") || is("_rebuild_tensor_v2"))
    return plain_tensor(arguments, /*names_dtype=*/false);
  if (is("_rebuild_tensor_v3") && find_dtype(arguments.item(6).text) != nullptr) {
    return plain_tensor(arguments, /*names_dtype=*/true);
  }
  if (is("_rebuild_wrapper_subclass") && find_dtype(arguments.item(1).text) != nullptr) {
    TorchTensor tensor{.shape = arguments.item(2).integers(),
                       .elements = {.dtype = &dtype_named(arguments.item(1).text)},
                       .storage = {}};
    require_fit(is_valid_shape(tensor.shape));
    return tensor;
  }
  if (function.is_global("torch._tensor", "_rebuild_from_type_v2")) {
    return rebuilt_by(arguments.item(0), arguments.item(2), depth + 1);
  }
  const bool wraps_first_argument = is("_rebuild_parameter") ||
                                    is("_rebuild_parameter_with_state") ||
                                    is("_rebuild_device_tensor_from_cpu_tensor");
  if (!wraps_first_argument || arguments.item(0).kind != Kind::Call) return std::nullopt;
  return rebuilt_by(*arguments.item(0).callable, *arguments.item(0).arguments, depth + 1);
}

}  // namespace

const DType& storage_dtype(std::string_view class_name) {
  const auto* known = std::ranges::find(kStorageDTypes, class_name, &NamePair::first);
  // Every other class of storage counts in bytes.
  return dtype_named(known == kStorageDTypes.end() ? "uint8" : known->second);
}

TorchStorage TorchStorage::of(const PickleObject& persistent_id) {
  const DType& dtype = storage_dtype(persistent_id.item(1).text);
  const std::int64_t count = persistent_id.item(4).integer();
  require_fit(0 <= count && count <= limits::kTensorBytes / dtype.size);
  require_within(std::ssize(persistent_id.item(2).text), limits::kFileNameBytes,
                 "bytes in the name of a storage");
  return {.key = persistent_id.item(2).string(), .dtype = &dtype, .bytes = count * dtype.size};
}

std::optional<TorchTensor> TorchTensor::of(const PickleObject& object) {
  if (object.kind != Kind::Call) return std::nullopt;
  return rebuilt_by(*object.callable, *object.arguments, /*depth=*/0);
}

}  // namespace shardkeep
