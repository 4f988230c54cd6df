// The table of dtypes.
#include "geometry/dtype.h"

#include <algorithm>
#include <array>

#include "base/error.h"

namespace shardkeep {
namespace {

using enum DType::Kind;
using enum FloatFormat::Top;

constexpr DType floating(std::string_view name, FloatFormat format) {
  const int bits = 1 + format.exponent_bits + format.mantissa_bits;
  return {.name = name, .size = bits / 8, .kind = Float, .format = format};
}

constexpr DType not_in_torch(DType dtype) {
  dtype.in_torch = false;
  return dtype;
}

constexpr auto kDTypes = std::to_array<DType>({
    floating("float32", {.exponent_bits = 8, .mantissa_bits = 23, .bias = 127}),
    floating("bfloat16", {.exponent_bits = 8, .mantissa_bits = 7, .bias = 127}),
    floating("float16", {.exponent_bits = 5, .mantissa_bits = 10, .bias = 15}),
    floating("float64", {.exponent_bits = 11, .mantissa_bits = 52, .bias = 1023}),
    {.name = "bool", .size = 1, .kind = Bool},
    {.name = "uint8", .size = 1, .kind = Unsigned},
    {.name = "uint16", .size = 2, .kind = Unsigned},
    {.name = "uint32", .size = 4, .kind = Unsigned},
    {.name = "uint64", .size = 8, .kind = Unsigned},
    {.name = "int8", .size = 1, .kind = Signed},
    {.name = "int16", .size = 2, .kind = Signed},
    {.name = "int32", .size = 4, .kind = Signed},
    {.name = "int64", .size = 8, .kind = Signed},
    {.name = "complex32", .size = 4},
    {.name = "complex64", .size = 8},
    {.name = "complex128", .size = 16},
    floating("float8_e5m2", {.exponent_bits = 5, .mantissa_bits = 2, .bias = 15}),
    floating("float8_e4m3fn",
             {.exponent_bits = 4, .mantissa_bits = 3, .bias = 7, .top = AllOnesNan}),
    floating("float8_e5m2fnuz",
             {.exponent_bits = 5, .mantissa_bits = 2, .bias = 16, .top = NegativeZeroNan}),
    floating("float8_e4m3fnuz",
             {.exponent_bits = 4, .mantissa_bits = 3, .bias = 8, .top = NegativeZeroNan}),
    {.name = "float8_e8m0fnu", .size = 1},
    {.name = "float4_e2m1fn_x2", .size = 1},
    // Only ml_dtypes has these. Those narrower than a byte still take one for each element.
    {.name = "bcomplex32", .size = 4, .in_torch = false},
    not_in_torch(floating("float8_e3m4", {.exponent_bits = 3, .mantissa_bits = 4, .bias = 3})),
    not_in_torch(floating("float8_e4m3", {.exponent_bits = 4, .mantissa_bits = 3, .bias = 7})),
    not_in_torch(
        floating("float8_e4m3b11fnuz",
                 {.exponent_bits = 4, .mantissa_bits = 3, .bias = 11, .top = NegativeZeroNan})),
    {.name = "float8_e5m3fnu", .size = 1, .in_torch = false},
    {.name = "float6_e2m3fn", .size = 1, .in_torch = false},
    {.name = "float6_e3m2fn", .size = 1, .in_torch = false},
    {.name = "float4_e2m1fn", .size = 1, .in_torch = false},
    {.name = "int1", .size = 1, .in_torch = false},
    {.name = "int2", .size = 1, .in_torch = false},
    {.name = "int4", .size = 1, .in_torch = false},
    {.name = "uint1", .size = 1, .in_torch = false},
    {.name = "uint2", .size = 1, .in_torch = false},
    {.name = "uint4", .size = 1, .in_torch = false},
});

}  // namespace

const DType* find_dtype(std::string_view name) {
  const auto* found = std::ranges::find(kDTypes, name, &DType::name);
  return found == kDTypes.end() ? nullptr : found;
}

const DType& dtype_named(std::string_view name) {
  const DType* dtype = find_dtype(name);
  if (dtype == nullptr)
    fail(ErrorCode::Unsupported, "this version of shardkeep does not know the dtype ", name);
  return *dtype;
}

}  // namespace shardkeep
