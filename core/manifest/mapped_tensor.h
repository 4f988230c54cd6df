// A mapped tensor is one that is not stored, but made of parts of stored tensors: by slicing,
// transposing, concatenating and the like. It only says where each element comes from, so every
// operation here is cheap, and none reads data.
//
// Each operation throws ErrorCode::Usage for arguments that do not fit, and names the tensor.
#pragma once

#include <compare>
#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "geometry/box_map.h"
#include "manifest/tree.h"

namespace shardkeep {

/// How the elements of a quantized array become numbers: each is multiplied by its block's scale.
struct Scaling {
  /// The stored array with a scale for each block. Its axes are the first ones of `block`.
  int scales = kNone;
  /// The size of a block on each axis of the elements.
  Dims block = {};
  /// Whether each stored byte has two 4-bit floats, so that the last axis is twice as long.
  bool is_fp4 = false;

  auto operator<=>(const Scaling&) const = default;
};

/// Some elements of a mapped tensor, and where they come from.
struct MappedPart {
  enum class Kind : std::uint8_t {
    Stored,  // from `array`
    Zeros,
    Kept,  // a load leaves these elements of its target as they are
  };

  Kind kind = Kind::Stored;
  int array = kNone;
  /// Set if the array is dequantized on the way.
  std::optional<Scaling> scaling = {};
  BoxMap map = {};

  auto operator<=>(const MappedPart&) const = default;
};

/// A tensor whose parts hold each of its elements exactly once, unless it has a `fault`.
struct MappedTensor {
  Dims shape = {};
  /// Null if it has no stored part, and so fits beside any dtype.
  const DType* dtype = nullptr;
  std::vector<MappedPart> parts = {};
  /// For messages: the key of the first stored tensor that it was made from.
  std::string label = {};
  /// A gap or an overlap from assemble(). It is reported once the tensor has a key to name.
  std::string fault = {};

  /// A whole stored array.
  static MappedTensor stored(int array, const Dims& shape, const DType& dtype, std::string key);
  /// A tensor of zeros, or of kept elements.
  static MappedTensor filler(MappedPart::Kind kind, const Dims& shape);

  /// The elements at start, start + step, ... along one axis, `count` of them.
  [[nodiscard]] MappedTensor slice(std::int64_t axis, std::int64_t start, std::int64_t count,
                                   std::int64_t step) const;
  /// Axis i of the result is axis `order[i]` of this tensor.
  [[nodiscard]] MappedTensor permute(const Dims& order) const;
  /// The same elements in row-major order. One size may be -1, for whatever is left.
  [[nodiscard]] MappedTensor reshape(Dims new_shape) const;

  /// The stored array that this is all of, with nothing moved or scaled. Otherwise kNone.
  [[nodiscard]] int whole_array() const;
  /// The distinct stored arrays of the parts, in the order of the parts.
  [[nodiscard]] std::vector<int> arrays() const;
  [[nodiscard]] bool has_kept_part() const;
  [[nodiscard]] bool is_dequantized() const;
  /// Whether the two have the same parts, and so surely the same elements.
  [[nodiscard]] bool is_same_as(const MappedTensor& other) const {
    return shape == other.shape && dtype == other.dtype && parts == other.parts;
  }
};

/// Tensors by their dotted names, in order.
using NamedTensors = std::vector<std::pair<std::string, MappedTensor>>;

// In these, an axis below zero counts from the end.

/// Joins tensors end to end along an axis that they have.
MappedTensor concatenate(const std::vector<MappedTensor>& tensors, std::int64_t axis);
/// Joins tensors of one shape along a new axis.
MappedTensor stack(const std::vector<MappedTensor>& tensors, std::int64_t axis);
/// Joins tensors of one shape along an axis that they have, taking one slice of each in turn.
MappedTensor interleave(const std::vector<MappedTensor>& tensors, std::int64_t axis);
/// Places each tensor at its offsets within a new one. A gap or an overlap becomes its `fault`.
MappedTensor assemble(const Dims& shape, const std::vector<std::pair<Dims, MappedTensor>>& pieces);

}  // namespace shardkeep
