// Writes uncompressed zips, as torch.save does. The first part has the records that a zip is made
// of, from which item_writer.h puts items together. ZipWriter streams a whole file with them.
//
// A zip is its entries, each a local header and its contents; then a directory record for each
// entry; and then the end records, which say where that directory is.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/bytes.h"

namespace shardkeep {

/// What a zip's records say of one entry.
struct ZipRecord {
  std::string_view name;
  std::int64_t bytes = 0;
  std::uint32_t crc = 0;
  /// Where the entry's local header starts in the zip.
  std::int64_t offset = 0;
  /// True if the contents are written before their CRC is known. A descriptor follows them then.
  bool is_streamed = false;
  /// True in a zip that may pass 4 GiB, and so uses the zip64 extension.
  bool is_zip64 = false;

  /// The size of a local header that has the field for padding, but no padding in it.
  [[nodiscard]] std::int64_t unpadded_header_bytes() const;

  /// Appends the local header. With a `padding`, an extra field of so many zeros aligns the
  /// contents.
  void append_header(std::string& out, std::optional<std::int64_t> padding = {}) const;
  void append_descriptor(std::string& out) const;
  void append_to_directory(std::string& out, std::string_view comment = {}) const;
};

/// What the end records say of the directory before them.
struct ZipEnd {
  std::int64_t entries = 0;
  std::int64_t directory_offset = 0;
  std::int64_t directory_bytes = 0;
  bool is_zip64 = false;

  void append(std::string& out) const;
};

/// Streams a zip of any size front to back, with every entry aligned as torch.save does.
class ZipWriter {
 public:
  struct Entry {
    std::string name;
    std::int64_t bytes = 0;
  };

  /// The size of the end records, which come right after the last entry's comment.
  static constexpr std::int64_t kEndBytes = 56 + 20 + 22;

  /// `last_comment` is the comment in the directory record of the last entry.
  ZipWriter(std::vector<Entry> entries, std::string last_comment);

  /// The size that the whole zip will have.
  [[nodiscard]] std::int64_t size() const;

  /// Takes the entries' contents, back to back and in slices of any size, and passes them to
  /// `write` with the records between them.
  void append(Bytes data, const std::function<void(Bytes)>& write);

  /// The directory and the end records, for the caller to write after all the contents.
  [[nodiscard]] std::string ending() const;

 private:
  [[nodiscard]] ZipRecord record(std::size_t entry) const;
  [[nodiscard]] std::string header(std::size_t entry) const;
  [[nodiscard]] std::string descriptor(std::size_t entry) const;

  std::vector<Entry> entries_;
  std::string last_comment_;
  std::vector<std::int64_t> offsets_{0};  // of each header, and of the directory
  std::vector<std::uint32_t> crcs_;
  std::size_t current_ = 0;
  /// The bytes that the current entry still lacks. Nothing until its header is written.
  std::optional<std::int64_t> left_;
};

}  // namespace shardkeep
