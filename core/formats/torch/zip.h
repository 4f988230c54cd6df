// Finds the entries in an uncompressed zip, such as torch.save writes.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>

namespace shardkeep {

struct ZipEntry {
  std::int64_t header_offset = 0;
  std::int64_t bytes = 0;
  /// Nothing if torch was told to compute none.
  std::optional<std::uint32_t> crc;
  bool is_compressed = false;
};

class Zip {
 public:
  /// Is asked only for bytes that lie within the zip.
  using Source = std::function<std::string(std::int64_t offset, std::int64_t length)>;

  static constexpr std::int64_t kLocalHeaderBytes = 30;

  static bool begins(std::string_view bytes) { return bytes.starts_with("PK\3\4"); }

  /// Reads the central directory. Throws ErrorCode::Damaged, as do all methods.
  Zip(std::int64_t size, Source source);
  /// It borrows `bytes`.
  explicit Zip(std::string_view bytes);

  /// By name, without the one folder that torch puts all entries in.
  [[nodiscard]] const std::map<std::string, ZipEntry>& entries() const { return entries_; }
  [[nodiscard]] const ZipEntry& entry(const std::string& name) const;

  /// Where the entry's contents begin.
  [[nodiscard]] std::int64_t offset_of(const ZipEntry& entry) const;

  /// The entry's contents, checked against their CRC. It is for pickles, and has their limit.
  [[nodiscard]] std::string read(const std::string& name) const;

 private:
  [[nodiscard]] std::string slice(std::int64_t offset, std::int64_t length) const;
  [[nodiscard]] std::string read_directory() const;

  std::int64_t size_;
  Source source_;
  std::map<std::string, ZipEntry> entries_;
};

/// Checks every entry of a zip against its CRC.
void verify_zip(std::string_view bytes);

}  // namespace shardkeep
