#include "geometry/dtype.h"

#include <algorithm>
#include <array>

#include "base/error.h"

namespace shardkeep {
namespace {

using enum DType::Kind;
using enum FloatFormat::Top;

constexpr auto kDTypes = std::to_array<DType>({
    {"float32", 4, Float, true, {8, 23, 127, Infinity}},
    {"bfloat16", 2, Float, true, {8, 7, 127, Infinity}},
    {"float16", 2, Float, true, {5, 10, 15, Infinity}},
    {"float64", 8, Float, true, {11, 52, 1023, Infinity}},
    {"bool", 1, Bool},
    {"uint8", 1, Unsigned},
    {"uint16", 2, Unsigned},
    {"uint32", 4, Unsigned},
    {"uint64", 8, Unsigned},
    {"int8", 1, Signed},
    {"int16", 2, Signed},
    {"int32", 4, Signed},
    {"int64", 8, Signed},
    {"complex32", 4},
    {"complex64", 8},
    {"complex128", 16},
    {"float8_e5m2", 1, Float, true, {5, 2, 15, Infinity}},
    {"float8_e4m3fn", 1, Float, true, {4, 3, 7, AllOnesNan}},
    {"float8_e5m2fnuz", 1, Float, true, {5, 2, 16, NegativeZeroNan}},
    {"float8_e4m3fnuz", 1, Float, true, {4, 3, 8, NegativeZeroNan}},
    {"float8_e8m0fnu", 1},
    {"float4_e2m1fn_x2", 1},
    // Only ml_dtypes has these. Those narrower than a byte still take one for each element.
    {"bcomplex32", 4, Raw, false},
    {"float8_e3m4", 1, Float, false, {3, 4, 3, Infinity}},
    {"float8_e4m3", 1, Float, false, {4, 3, 7, Infinity}},
    {"float8_e4m3b11fnuz", 1, Float, false, {4, 3, 11, NegativeZeroNan}},
    {"float8_e5m3fnu", 1, Raw, false},
    {"float6_e2m3fn", 1, Raw, false},
    {"float6_e3m2fn", 1, Raw, false},
    {"float4_e2m1fn", 1, Raw, false},
    {"int1", 1, Raw, false},
    {"int2", 1, Raw, false},
    {"int4", 1, Raw, false},
    {"uint1", 1, Raw, false},
    {"uint2", 1, Raw, false},
    {"uint4", 1, Raw, false},
});

}  // namespace

const DType* find_dtype(std::string_view name) {
  const auto* found = std::ranges::find(kDTypes, name, &DType::name);
  return found == kDTypes.end() ? nullptr : found;
}

const DType& dtype_named(std::string_view name) {
  const DType* dtype = find_dtype(name);
  if (dtype == nullptr) fail("this version of shardkeep does not know the dtype ", name);
  return *dtype;
}

}  // namespace shardkeep
