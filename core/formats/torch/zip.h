// Finds the entries in an uncompressed zip, such as torch.save writes.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>

namespace shardkeep {

/// What a zip's directory says of one entry.
struct ZipEntry {
  std::int64_t header_offset = 0;
  std::int64_t bytes = 0;
  /// The CRC-32 of the contents. Nothing if torch was told to compute none.
  std::optional<std::uint32_t> crc;
  bool is_compressed = false;
};

/// A zip that is read in ranges, so that it may lie within a larger file or on another host. All
/// methods throw ErrorCode::Damaged if it is malformed.
class Zip {
 public:
  /// Reads a range of the zip. It is asked only for bytes that lie within that.
  using Source = std::function<std::string(std::int64_t offset, std::int64_t length)>;

  static constexpr std::int64_t kLocalHeaderBytes = 30;
  /// In a field of 32 bits, the mark that the number is in the zip64 field.
  static constexpr std::int64_t kSeeZip64 = 0xFFFFFFFF;

  /// Whether these bytes are the start of a zip.
  static bool begins(std::string_view bytes) { return bytes.starts_with("PK\3\4"); }

  /// Reads the directory of a zip of `size` bytes.
  Zip(std::int64_t size, Source source);
  /// The same for a zip in memory, which it borrows.
  explicit Zip(std::string_view bytes);

  /// The entries by name, without the one folder that torch puts all entries in.
  [[nodiscard]] const std::map<std::string, ZipEntry>& entries() const { return entries_; }
  [[nodiscard]] const ZipEntry& entry(const std::string& name) const;

  /// Where the entry's contents begin.
  [[nodiscard]] std::int64_t offset_of(const ZipEntry& entry) const;

  /// The entry's contents, checked against their CRC. They may be as large as a pickle may.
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
