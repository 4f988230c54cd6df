// Parses a zip's directory. The offsets of fields are those of PKWARE's APPNOTE.TXT.
#include "formats/torch/zip.h"

#include <algorithm>

#include "base/budget.h"
#include "base/crc32.h"

namespace shardkeep {
namespace {

using U16 = std::uint16_t;
using U32 = std::uint32_t;

constexpr std::int64_t kEndBytes = 22;
constexpr std::int64_t kLocatorBytes = 20;
constexpr std::int64_t kEnd64Bytes = 56;
constexpr std::size_t kRecordBytes = 46;

void require(bool holds) {
  if (!holds) fail_damaged("its zip directory is damaged");
}

/// The number at `offset` in a record.
template <typename T>
T field(std::string_view record, std::size_t offset) {
  require(offset + sizeof(T) <= record.size());
  return load_as<T>(&record[offset]);
}

/// The contents of the zip64 field among a record's extra fields.
std::string_view zip64_field(std::string_view extra) {
  while (field<U16>(extra, 0) != 1) {
    extra.remove_prefix(std::min<std::size_t>(4 + field<U16>(extra, 2), extra.size()));
  }
  return extra.substr(4, field<U16>(extra, 2));
}

/// Parses a directory record, whose extra fields are `extra`.
ZipEntry entry_from(std::string_view record, std::string_view extra) {
  // The zip64 field has just the numbers that overflow, in the order in which they are read here.
  std::size_t wide_fields = 0;
  const auto widened = [&](std::size_t offset) {
    const std::int64_t value = field<U32>(record, offset);
    return value == Zip::kSeeZip64 ? field<std::int64_t>(zip64_field(extra), 8 * wide_fields++)
                                   : value;
  };
  ZipEntry entry;
  entry.bytes = widened(24);
  entry.is_compressed = field<U16>(record, 10) != 0;
  require(widened(20) == entry.bytes || entry.is_compressed);
  entry.header_offset = widened(42);
  if (const auto crc = field<U32>(record, 16); crc != 0) entry.crc = crc;
  return entry;
}

void require_crc(const std::string& name, const ZipEntry& entry, std::string_view contents) {
  if (entry.crc && *entry.crc != crc32(bytes_of(contents))) {
    fail_damaged("it is damaged: its entry ", in_quotes(name), " fails its checksum");
  }
}

}  // namespace

Zip::Zip(std::int64_t size, Source source) : size_(size), source_(std::move(source)) {
  const std::string directory = read_directory();
  // The entries together must fit the zip, as ones that overlap could take any time to verify.
  std::int64_t room = size_;
  for (std::string_view rest = directory; !rest.empty();) {
    require(rest.starts_with("PK\1\2"));
    const std::size_t name_bytes = field<U16>(rest, 28);
    const std::size_t extra_bytes = field<U16>(rest, 30);
    const std::size_t length = kRecordBytes + name_bytes + extra_bytes + field<U16>(rest, 32);
    require(length <= rest.size());
    const std::string_view name = rest.substr(kRecordBytes, name_bytes);
    const ZipEntry entry = entry_from(rest, rest.substr(kRecordBytes + name_bytes, extra_bytes));
    const std::int64_t stored = entry.is_compressed ? 0 : entry.bytes;
    require(0 <= entry.header_offset && entry.header_offset <= size_ - kLocalHeaderBytes &&
            0 <= stored && stored <= room);
    room -= stored;
    entries_.emplace(name.substr(name.find('/') + 1), entry);
    rest.remove_prefix(length);
  }
}

Zip::Zip(std::string_view bytes)
    : Zip(std::ssize(bytes), [bytes](std::int64_t offset, std::int64_t length) {
        return std::string(bytes.substr(offset, length));
      }) {}

std::string Zip::slice(std::int64_t offset, std::int64_t length) const {
  require(offset >= 0 && length >= 0 && length <= size_ - offset);
  return source_(offset, length);
}

std::string Zip::read_directory() const {
  // torch writes no comment, so the end record is the last thing in the file.
  const std::string end = size_ < kEndBytes ? "" : slice(size_ - kEndBytes, kEndBytes);
  if (!end.starts_with("PK\5\6")) fail_damaged("its zip has no end, so it is truncated or damaged");
  const std::int64_t locator_at = size_ - kEndBytes - kLocatorBytes;
  const std::string locator = locator_at < 0 ? "" : slice(locator_at, kLocatorBytes);
  const auto directory = [&](std::int64_t offset, std::int64_t length) {
    require(length <= size_);
    require_within(length, limits::kZipDirectoryBytes, "bytes in the directory of a zip");
    return slice(offset, length);
  };
  if (!locator.starts_with("PK\6\7")) return directory(field<U32>(end, 16), field<U32>(end, 12));
  const std::string end64 = slice(field<std::int64_t>(locator, 8), kEnd64Bytes);
  require(end64.starts_with("PK\6\6"));
  return directory(field<std::int64_t>(end64, 48), field<std::int64_t>(end64, 40));
}

const ZipEntry& Zip::entry(const std::string& name) const {
  const auto found = entries_.find(name);
  if (found == entries_.end()) {
    fail_damaged("its zip lacks ", in_quotes(name), ", so it is damaged or not from torch.save");
  }
  return found->second;
}

std::int64_t Zip::offset_of(const ZipEntry& entry) const {
  const std::string header = slice(entry.header_offset, kLocalHeaderBytes);
  const std::int64_t offset =
      entry.header_offset + kLocalHeaderBytes + field<U16>(header, 26) + field<U16>(header, 28);
  require(begins(header) && !entry.is_compressed && entry.bytes <= size_ - offset);
  return offset;
}

std::string Zip::read(const std::string& name) const {
  const ZipEntry& found = entry(name);
  const std::int64_t offset = offset_of(found);
  require_within(found.bytes, limits::kPickleBytes, "bytes in a pickle");
  std::string contents = slice(offset, found.bytes);
  require_crc(name, found, contents);
  return contents;
}

void verify_zip(std::string_view bytes) {
  const Zip zip(bytes);
  for (const auto& [name, entry] : zip.entries()) {
    require_crc(name, entry, bytes.substr(zip.offset_of(entry), entry.bytes));
  }
}

}  // namespace shardkeep
