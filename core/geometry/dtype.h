// The types of tensor elements that shardkeep knows.
#pragma once

#include <cstdint>
#include <string_view>

namespace shardkeep {

/// How a floating-point type spends its bits, and what it does at the top of its range.
struct FloatFormat {
  enum class Top : std::uint8_t {
    Infinity,         // IEEE 754
    AllOnesNan,       // no infinity ("fn")
    NegativeZeroNan,  // no infinity and no -0 ("fnuz")
  };
  int exponent_bits = 0;
  int mantissa_bits = 0;
  int bias = 0;
  Top top = Top::Infinity;
};

/// An element type. Each has one instance, so two are equal exactly if their addresses are.
struct DType {
  /// Raw types are stored and loaded, but not cast.
  enum class Kind : std::uint8_t { Bool, Signed, Unsigned, Float, Raw };

  std::string_view name;  // as NumPy, ml_dtypes and torch spell it
  std::int64_t size = 0;  // in bytes
  Kind kind = Kind::Raw;
  bool in_torch = true;     // whether torch has this type
  FloatFormat format = {};  // only for Kind::Float
};

/// The dtype of this name, or null if there is none.
const DType* find_dtype(std::string_view name);

/// The dtype of this name. Throws ErrorCode::Unsupported if there is none.
const DType& dtype_named(std::string_view name);

}  // namespace shardkeep
