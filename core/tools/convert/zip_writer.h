#pragma once

#include <string>
#include <vector>

#include "store/store.h"
#include "tools/convert/provenance.h"

namespace shardkeep {

/// Writes an uncompressed zip of any size front to back, with every entry aligned as torch.save
/// does. The last entry's comment is the stamp of `convert`.
class ZipWriter {
 public:
  struct Entry {
    std::string name;
    std::int64_t bytes = 0;
  };

  /// The length of the records that end the zip, right after that comment.
  static constexpr std::int64_t kEndBytes = 56 + 20 + 22;

  explicit ZipWriter(std::vector<Entry> entries);

  [[nodiscard]] std::int64_t size() const;
  /// The entries' contents, back to back and in any slices. After the last it ends the zip.
  void append(FileWriter& file, Bytes data);

 private:
  void write(FileWriter& file, Bytes data);
  void write_directory(FileWriter& file);
  [[nodiscard]] std::string header(std::size_t entry, std::int64_t offset) const;
  [[nodiscard]] std::string descriptor(std::size_t entry) const;
  [[nodiscard]] std::string directory() const;

  std::vector<Entry> entries_;
  std::vector<std::int64_t> offsets_;  // of each header, and of the directory
  std::vector<std::uint32_t> crcs_;
  RunningFingerprint written_;
  std::size_t current_ = 0;
  std::int64_t left_ = -1;  // of the current entry, once its header is written
};

}  // namespace shardkeep
