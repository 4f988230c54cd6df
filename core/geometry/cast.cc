// The general cast goes through a double, element by element. The casts among float32, bfloat16
// and float16 have fast paths that the compiler vectorises.
#include "geometry/cast.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>

#include "base/bytes.h"

namespace shardkeep {
namespace {

using Bits = std::uint64_t;
using Kind = DType::Kind;
using Top = FloatFormat::Top;

constexpr Bits bit(int position) { return Bits{1} << static_cast<unsigned>(position); }
constexpr Bits low_bits(int count) { return bit(count) - 1; }

Bits sign_bit(const FloatFormat& format) {
  return bit(format.exponent_bits + format.mantissa_bits);
}

/// The lowest magnitude that is not a finite number.
Bits overflow_code(const FloatFormat& format) {
  if (format.top == Top::Infinity) return sign_bit(format) - bit(format.mantissa_bits);
  return sign_bit(format) - (format.top == Top::AllOnesNan ? 1 : 0);
}

/// The value of a float's bits. A double holds every value of the narrower types exactly.
double decode_float(Bits bits, const DType& dtype) {
  if (dtype.size == 8) return std::bit_cast<double>(bits);
  if (dtype.size == 4) return std::bit_cast<float>(static_cast<std::uint32_t>(bits));
  const FloatFormat& format = dtype.format;
  const Bits magnitude = bits & (sign_bit(format) - 1);
  double value = std::numeric_limits<double>::quiet_NaN();
  if (format.top == Top::NegativeZeroNan && bits == sign_bit(format)) return value;
  if (magnitude < overflow_code(format)) {
    const auto exponent = static_cast<int>(magnitude / bit(format.mantissa_bits));
    const Bits significand = (magnitude & low_bits(format.mantissa_bits)) |
                             (exponent == 0 ? 0 : bit(format.mantissa_bits));
    const int scale = std::max(exponent, 1) - format.bias - format.mantissa_bits;
    value = static_cast<double>(significand) * std::bit_cast<double>((scale + 1023) * bit(52));
  } else if (format.top == Top::Infinity && magnitude == overflow_code(format)) {
    value = std::numeric_limits<double>::infinity();
  }
  return bits == magnitude ? value : -value;
}

/// The bits of the float that is nearest to `value`, with ties to even.
Bits encode_float(double value, const DType& dtype) {
  if (dtype.size == 8) return std::bit_cast<Bits>(value);
  if (dtype.size == 4) return std::bit_cast<std::uint32_t>(static_cast<float>(value));
  const FloatFormat& format = dtype.format;
  const Bits sign = std::signbit(value) ? sign_bit(format) : 0;
  if (std::isnan(value) && format.top == Top::Infinity) {
    return sign | overflow_code(format) | bit(format.mantissa_bits - 1);
  }
  const auto wide = std::bit_cast<Bits>(std::fabs(value));
  const int exponent = static_cast<int>(wide / bit(52)) - 1023 + format.bias;
  const int dropped = std::min(52 - format.mantissa_bits + std::max(1 - exponent, 0), 63);
  const Bits significand = (wide & low_bits(52)) | bit(52);
  const Bits odd = (significand & bit(dropped)) == 0 ? 0 : 1;
  const Bits rounded =
      (significand + low_bits(dropped - 1) + odd) >> static_cast<unsigned>(dropped);
  // The significand's leading one, and any carry from rounding, add to the exponent.
  const Bits magnitude = (std::max(exponent - 1, 0) * bit(format.mantissa_bits)) + rounded;
  if (magnitude == 0 && format.top == Top::NegativeZeroNan) return 0;
  return sign | std::min(magnitude, overflow_code(format));
}

/// Converts with round-to-odd: if bits are lost, the last one kept is set. That prevents double
/// rounding when the result is rounded again, to a narrower float.
double to_double_rounding_to_odd(Bits magnitude) {
  const Bits excess = low_bits(std::max(11 - std::countl_zero(magnitude), 0));
  return static_cast<double>((magnitude & ~excess) | ((magnitude & excess) == 0 ? 0 : excess + 1));
}

Bits truncate_to_integer(double value) {
  if (std::isnan(value)) return 0;
  if (value < 0) return static_cast<Bits>(static_cast<std::int64_t>(std::max(value, -0x1p63)));
  return value >= 0x1p64 ? ~Bits{0} : static_cast<Bits>(value);
}

/// Converts one element between any two dtypes that can be cast.
Bits convert(Bits bits, const DType& from, const DType& to) {
  if (from.kind == Kind::Float) {
    const double value = decode_float(bits, from);
    if (to.kind == Kind::Float) return encode_float(value, to);
    return to.kind == Kind::Bool ? static_cast<Bits>(value != 0) : truncate_to_integer(value);
  }
  const int top = static_cast<int>(8 * from.size) - 1;
  const bool negative = from.kind == Kind::Signed && (bits & bit(top)) != 0;
  if (negative) bits |= ~low_bits(top);
  if (to.kind != Kind::Float) return to.kind == Kind::Bool ? static_cast<Bits>(bits != 0) : bits;
  const Bits magnitude = negative ? 0 - bits : bits;
  const double value =
      to.size == 8 ? static_cast<double>(magnitude) : to_double_rounding_to_odd(magnitude);
  return encode_float(negative ? -value : value, to);
}

/// Applies `change` to the bits of each element. From and To are unsigned integers of their sizes.
template <typename From, typename To>
void transform(const Row& from, const Row& to, std::int64_t count, auto change) {
  const std::byte* source = from.data;
  std::byte* target = to.data;
  const auto run = [=](auto source_stride, auto target_stride) {
    for (std::int64_t i = 0; i < count; ++i) {
      const auto bits = load_as<From>(source + (i * source_stride));
      store_as(target + (i * target_stride), static_cast<To>(change(bits)));
    }
  };
  // Strides that are known at compile time let the compiler vectorise the loop.
  if (from.stride == sizeof(From) && to.stride == sizeof(To)) {
    run(std::integral_constant<int, sizeof(From)>(), std::integral_constant<int, sizeof(To)>());
  } else {
    run(from.stride, to.stride);
  }
}

// The casts of mixed-precision training. They give what convert() does, but have no branch.

/// A mask in place of ?:, which compilers do not vectorise around floating-point arithmetic.
std::uint32_t choose(bool condition, std::uint32_t yes, std::uint32_t no) {
  const std::uint32_t mask = 0U - static_cast<std::uint32_t>(condition);
  return (yes & mask) | (no & ~mask);
}

constexpr std::uint32_t kMagnitude32 = 0x7FFFFFFF;
constexpr std::uint32_t kInfinity32 = 0x7F800000;
constexpr std::uint32_t kInfinity16 = 0x7C00;
constexpr std::uint32_t kBiasGap = (127U - 15U) << 23U;

/// bfloat16 is the top half of float32.
constexpr auto kFromBfloat16 = [](std::uint32_t bits) { return bits << 16U; };
constexpr auto kToBfloat16 = [](std::uint32_t bits) {
  const bool is_nan = (bits & kMagnitude32) > kInfinity32;
  return choose(is_nan, bits | 0x400000U, bits + 0x7FFFU + ((bits >> 16U) & 1U)) >> 16U;
};

constexpr auto kFromFloat16 = [](std::uint32_t bits) {
  const std::uint32_t magnitude = bits & 0x7FFFU;
  const auto subnormal =
      std::bit_cast<std::uint32_t>(static_cast<float>(static_cast<int>(magnitude)) * 0x1p-24F);
  const std::uint32_t finite = choose(magnitude < 0x400U, subnormal, (magnitude << 13U) + kBiasGap);
  const std::uint32_t special =
      choose(magnitude == kInfinity16, kInfinity32, kInfinity32 | 0x400000U);
  return ((bits ^ magnitude) << 16U) | choose(magnitude < kInfinity16, finite, special);
};
constexpr auto kToFloat16 = [](std::uint32_t bits) {
  const std::uint32_t magnitude = bits & kMagnitude32;
  // The float 0.5 has the same last place as a subnormal float16, so the addition does the
  // rounding.
  const std::uint32_t subnormal =
      std::bit_cast<std::uint32_t>(std::bit_cast<float>(magnitude) + 0.5F) -
      std::bit_cast<std::uint32_t>(0.5F);
  const std::uint32_t normal = (magnitude - kBiasGap + 0xFFFU + ((magnitude >> 13U) & 1U)) >> 13U;
  const std::uint32_t number = choose(magnitude < kBiasGap + (1U << 23U), subnormal,
                                      choose(normal < kInfinity16, normal, kInfinity16));
  return ((bits ^ magnitude) >> 16U) |
         choose(magnitude > kInfinity32, kInfinity16 | 0x200U, number);
};

/// Calls `use` with an unsigned integer of `size` bytes, for the sake of its type.
void with_unsigned_of(std::int64_t size, auto use) {
  switch (size) {
    case 1: return use(std::uint8_t{});
    case 2: return use(std::uint16_t{});
    case 4: return use(std::uint32_t{});
    default: return use(std::uint64_t{});
  }
}

}  // namespace

bool can_cast(const DType& from, const DType& to) {
  return from.kind != Kind::Raw && to.kind != Kind::Raw;
}

void cast_row(const Row& from, const Row& to, std::int64_t count) {
  static const DType* const float32 = &dtype_named("float32");
  static const DType* const float16 = &dtype_named("float16");
  static const DType* const bfloat16 = &dtype_named("bfloat16");
  if (from.dtype == float32 && to.dtype == bfloat16) {
    transform<std::uint32_t, std::uint16_t>(from, to, count, kToBfloat16);
  } else if (from.dtype == bfloat16 && to.dtype == float32) {
    transform<std::uint16_t, std::uint32_t>(from, to, count, kFromBfloat16);
  } else if (from.dtype == float32 && to.dtype == float16) {
    transform<std::uint32_t, std::uint16_t>(from, to, count, kToFloat16);
  } else if (from.dtype == float16 && to.dtype == float32) {
    transform<std::uint16_t, std::uint32_t>(from, to, count, kFromFloat16);
  } else if (from.dtype == bfloat16 && to.dtype == float16) {
    transform<std::uint16_t, std::uint16_t>(
        from, to, count, [](auto bits) { return kToFloat16(kFromBfloat16(bits)); });
  } else if (from.dtype == float16 && to.dtype == bfloat16) {
    transform<std::uint16_t, std::uint16_t>(
        from, to, count, [](auto bits) { return kToBfloat16(kFromFloat16(bits)); });
  } else {
    with_unsigned_of(from.dtype->size, [&]<typename From>(From) {
      with_unsigned_of(to.dtype->size, [&]<typename To>(To) {
        transform<From, To>(from, to, count,
                            [&](Bits bits) { return convert(bits, *from.dtype, *to.dtype); });
      });
    });
  }
}

}  // namespace shardkeep
