// The encoding of messages between ranks. No file holds it, so it may change with any version.
//
// Integers and enums are varints (LEB128). Strings and vectors start with their length. Doubles,
// pairs and optionals also work as they are. A struct takes part by listing its members:
//
//     static auto fields(auto& self) { return std::tie(self.a, self.b); }
#pragma once

#include <bit>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <tuple>
#include <type_traits>
#include <utility>
#include <vector>

#include "base/error.h"

namespace shardkeep::wire {

template <typename T>
concept Number = std::is_integral_v<T> || std::is_enum_v<T>;

template <typename T>
concept Record = requires(T& record) { T::fields(record); };

/// Appends values to a message.
class Encoder {
 public:
  template <Number T>
  void put(T number) {
    auto rest = static_cast<std::uint64_t>(number);
    for (; rest >= 0x80; rest >>= 7U) out_.push_back(static_cast<char>(rest | 0x80U));
    out_.push_back(static_cast<char>(rest));
  }
  void put(double number) { put(std::bit_cast<std::uint64_t>(number)); }
  void put(const std::string& text) {
    put(text.size());
    out_ += text;
  }
  template <typename A, typename B>
  void put(const std::pair<A, B>& pair) {
    put(pair.first);
    put(pair.second);
  }
  template <typename T>
  void put(const std::vector<T>& items) {
    put(items.size());
    for (const T& item : items) put(item);
  }
  template <typename T>
  void put(const std::optional<T>& item) {
    put(item.has_value());
    if (item) put(*item);
  }
  template <Record T>
  void put(const T& record) {
    std::apply([&](const auto&... field) { (put(field), ...); }, T::fields(record));
  }

  std::string take() { return std::move(out_); }

 private:
  std::string out_;
};

/// Takes values from the front of a message, and checks each against what is left of it.
class Decoder {
 public:
  explicit Decoder(std::string_view in) : in_(in) {}

  template <Number T>
  void get(T& number) {
    std::uint64_t value = 0;
    for (unsigned shift = 0;; shift += 7) {
      require(!in_.empty() && shift < 64);
      const auto byte = static_cast<std::uint8_t>(in_.front());
      in_.remove_prefix(1);
      require(shift < 63 || byte <= 1);
      value |= std::uint64_t{byte & 0x7FU} << shift;
      if (byte < 0x80) break;
    }
    number = static_cast<T>(value);
    require(static_cast<std::uint64_t>(number) == value);
  }
  void get(double& number) {
    std::uint64_t bits = 0;
    get(bits);
    number = std::bit_cast<double>(bits);
  }
  void get(std::string& text) {
    const std::size_t length = count();
    text = in_.substr(0, length);
    in_.remove_prefix(length);
  }
  template <typename A, typename B>
  void get(std::pair<A, B>& pair) {
    get(pair.first);
    get(pair.second);
  }
  template <typename T>
  void get(std::vector<T>& items) {
    items.resize(count());
    for (T& item : items) get(item);
  }
  template <typename T>
  void get(std::optional<T>& item) {
    bool present = false;
    get(present);
    if (present) get(item.emplace(T{}));
  }
  template <Record T>
  void get(T& record) {
    std::apply([&](auto&... field) { (get(field), ...); }, T::fields(record));
  }

  [[nodiscard]] bool is_at_end() const { return in_.empty(); }
  void expect_end() const { require(in_.empty()); }

 private:
  static void require(bool holds) {
    if (holds) return;
    fail(ErrorCode::Mismatch,
         "a message between ranks is malformed; run one shardkeep version on all");
  }
  /// Takes the length of a string or a vector.
  std::size_t count() {
    std::size_t items = 0;
    get(items);
    require(items <= in_.size());  // every item takes a byte or more
    return items;
  }

  std::string_view in_;
};

template <typename T>
std::string encode(const T& value) {
  Encoder encoder;
  encoder.put(value);
  return encoder.take();
}

/// The inverse of encode(). Throws ErrorCode::Mismatch if `bytes` are not exactly one T.
template <typename T>
T decode(std::string_view bytes) {
  T value{};
  Decoder decoder(bytes);
  decoder.get(value);
  decoder.expect_end();
  return value;
}

}  // namespace shardkeep::wire
