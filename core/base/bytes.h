// Raw bytes: views of them, an aligned buffer, and little-endian integers.
#pragma once

#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <memory>
#include <new>
#include <span>
#include <string>
#include <string_view>

#include "base/limits.h"

namespace shardkeep {

static_assert(std::endian::native == std::endian::little,
              "tensors are stored as they lie in memory");

using Bytes = std::span<const std::byte>;
using MutableBytes = std::span<std::byte>;

inline Bytes bytes_of(std::string_view text) { return std::as_bytes(std::span(text)); }
inline MutableBytes mutable_bytes_of(std::string& text) {
  return std::as_writable_bytes(std::span(text));
}
inline std::string_view text_of(Bytes bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

/// Reads a T from memory that need not be aligned.
template <typename T>
T load_as(const void* address) {
  T value{};
  std::memcpy(&value, address, sizeof value);
  return value;
}

/// Writes a T to memory that need not be aligned.
template <typename T>
void store_as(void* address, T value) {
  std::memcpy(address, &value, sizeof value);
}

/// Appends `value` as a little-endian T.
template <typename T, typename Value>
void append_as(std::string& out, Value value) {
  const auto raw = std::bit_cast<std::array<char, sizeof(T)>>(static_cast<T>(value));
  out.append(raw.data(), raw.size());
}

/// `a / b`, rounded up. `a` must not be negative, and `b` must be positive.
constexpr std::int64_t ceil_div(std::int64_t a, std::int64_t b) { return (a + b - 1) / b; }

/// The lowest multiple of `b` that is not below `a`.
constexpr std::int64_t round_up(std::int64_t a, std::int64_t b) { return ceil_div(a, b) * b; }

/// Page-aligned, uninitialised memory.
class Buffer {
 public:
  explicit Buffer(std::int64_t size)
      : data_(static_cast<std::byte*>(::operator new(size, kAlign))), size_(size) {}

  [[nodiscard]] std::byte* data() const { return data_.get(); }
  [[nodiscard]] std::int64_t size() const { return size_; }
  [[nodiscard]] MutableBytes slice(std::int64_t offset, std::int64_t length) const {
    return {data() + offset, static_cast<std::size_t>(length)};
  }

 private:
  static constexpr std::align_val_t kAlign{limits::kAlignment};
  struct Free {
    void operator()(std::byte* data) const { ::operator delete(data, kAlign); }
  };
  std::unique_ptr<std::byte, Free> data_;
  std::int64_t size_;
};

/// The low `digits` hexadecimal digits of `value`.
inline std::string to_hex(std::uint64_t value, int digits) {
  std::string text(digits, '0');
  for (int i = digits - 1; i >= 0; --i, value >>= 4U) text[i] = "0123456789abcdef"[value & 15U];
  return text;
}

}  // namespace shardkeep
