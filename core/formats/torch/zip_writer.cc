// The layout of each record is that of PKWARE's APPNOTE.TXT.
#include "formats/torch/zip_writer.h"

#include <algorithm>

#include "base/crc32.h"
#include "base/error.h"
#include "formats/torch/zip.h"

namespace shardkeep {
namespace {

using U16 = std::uint16_t;
using U32 = std::uint32_t;
using U64 = std::uint64_t;

/// The id and the length that begin each extra field.
constexpr std::int64_t kFieldHeadBytes = 4;

U16 zip_version(bool is_zip64) { return is_zip64 ? 45 : 20; }

/// Appends a field of 32 bits, or the mark that sends a reader to the zip64 field for it.
void append_narrow(std::string& out, std::int64_t number) {
  append_as<U32>(out, std::min(number, Zip::kSeeZip64));
}

/// The extra field with those of the numbers that 32 bits cannot hold. Empty if there are none.
std::string wide_numbers(std::initializer_list<std::int64_t> numbers) {
  std::string wide;
  for (const std::int64_t number : numbers) {
    if (number >= Zip::kSeeZip64) append_as<U64>(wide, number);
  }
  if (wide.empty()) return wide;
  std::string head;
  append_as<U16>(head, 1);  // the id of this field
  append_as<U16>(head, wide.size());
  return head + wide;
}

/// Appends the fields that a local header and a directory record share.
void append_shared_fields(std::string& out, const ZipRecord& record, std::size_t extra_bytes) {
  constexpr U16 kHasDescriptor = 8;
  constexpr U16 kFirstOfJanuary1980 = 0x21;
  append_as<U16>(out, zip_version(record.is_zip64));
  append_as<U16>(out, record.is_streamed ? kHasDescriptor : 0);
  append_as<U32>(out, 0);  // no compression; midnight
  append_as<U16>(out, kFirstOfJanuary1980);
  append_as<U32>(out, record.crc);
  append_narrow(out, record.bytes);  // as stored
  append_narrow(out, record.bytes);  // as extracted
  append_as<U16>(out, record.name.size());
  append_as<U16>(out, extra_bytes);
}

}  // namespace

std::int64_t ZipRecord::unpadded_header_bytes() const {
  const std::int64_t wide = bytes < Zip::kSeeZip64 ? 0 : std::ssize(wide_numbers({bytes, bytes}));
  return Zip::kLocalHeaderBytes + std::ssize(name) + wide + kFieldHeadBytes;
}

void ZipRecord::append_header(std::string& out, std::optional<std::int64_t> padding) const {
  ZipRecord shown = *this;
  // The descriptor has a streamed entry's CRC and size. The header only tells if that is wide.
  if (is_streamed) shown.crc = 0;
  if (is_streamed && bytes < Zip::kSeeZip64) shown.bytes = 0;
  const std::string wide = wide_numbers({bytes, bytes});
  append_shared_fields(out += "PK\3\4", shown,
                       wide.size() + (padding ? kFieldHeadBytes + *padding : 0));
  (out += name) += wide;
  if (!padding) return;
  append_as<U16>(out += "SK", *padding);
  out.append(*padding, '\0');
}

void ZipRecord::append_descriptor(std::string& out) const {
  append_as<U32>(out += "PK\7\10", crc);
  for (int i = 0; i < 2; ++i) {  // as stored, and as extracted
    bytes >= Zip::kSeeZip64 ? append_as<U64>(out, bytes) : append_as<U32>(out, bytes);
  }
}

void ZipRecord::append_to_directory(std::string& out, std::string_view comment) const {
  const std::string wide = wide_numbers({bytes, bytes, offset});
  append_as<U16>(out += "PK\1\2", zip_version(is_zip64));
  append_shared_fields(out, *this, wide.size());
  append_as<U16>(out, comment.size());
  out.append(8, '\0');  // no disk number or attributes
  append_narrow(out, offset);
  ((out += name) += wide) += comment;
}

void ZipEnd::append(std::string& out) const {
  if (is_zip64) {
    append_as<U64>(out += "PK\6\6", 44);  // the size of the rest of this record
    for (int i = 0; i < 2; ++i) append_as<U16>(out, zip_version(is_zip64));  // made by, and needed
    append_as<U64>(out, 0);  // the numbers of two disks
    for (const std::int64_t number : {entries, entries, directory_bytes, directory_offset}) {
      append_as<U64>(out, number);
    }
    append_as<U32>(out += "PK\6\7", 0);  // the locator of that record
    append_as<U64>(out, directory_offset + directory_bytes);
    append_as<U32>(out, 1);  // disks
  }
  append_as<U32>(out += "PK\5\6", 0);
  for (int i = 0; i < 2; ++i) append_as<U16>(out, std::min<std::int64_t>(entries, 0xFFFF));
  append_narrow(out, directory_bytes);
  append_narrow(out, directory_offset);
  append_as<U16>(out, 0);  // no comment
}

ZipWriter::ZipWriter(std::vector<Entry> entries, std::string last_comment)
    : entries_(std::move(entries)), last_comment_(std::move(last_comment)), crcs_(entries_.size()) {
  for (std::size_t i = 0; i < entries_.size(); ++i) {
    offsets_.push_back(offsets_[i] + std::ssize(header(i)) + entries_[i].bytes +
                       std::ssize(descriptor(i)));
  }
}

std::int64_t ZipWriter::size() const { return offsets_.back() + std::ssize(ending()); }

void ZipWriter::append(Bytes data, const std::function<void(Bytes)>& write) {
  for (; current_ < entries_.size(); ++current_, left_.reset()) {
    if (!left_) write(bytes_of(header(current_)));
    std::int64_t& left = left_.emplace(left_.value_or(entries_[current_].bytes));
    while (left > 0 && !data.empty()) {
      // A part stays in the cache from its checksum to its copy.
      const Bytes part = data.first(std::min({left, std::ssize(data), limits::kWriteBytes}));
      crcs_[current_] = crc32(part, crcs_[current_]);
      write(part);
      data = data.subspan(part.size());
      left -= std::ssize(part);
    }
    if (left > 0) return;
    write(bytes_of(descriptor(current_)));
  }
  if (!data.empty()) {
    fail(ErrorCode::Other,
         "a zip was given more than it was planned for; this is a bug in shardkeep");
  }
}

std::string ZipWriter::ending() const {
  std::string out;
  for (std::size_t i = 0; i < entries_.size(); ++i) {
    record(i).append_to_directory(out, i + 1 == entries_.size() ? last_comment_ : "");
  }
  const ZipEnd end{.entries = std::ssize(entries_),
                   .directory_offset = offsets_.back(),
                   .directory_bytes = std::ssize(out),
                   .is_zip64 = true};
  end.append(out);
  return out;
}

ZipRecord ZipWriter::record(std::size_t entry) const {
  return {.name = entries_[entry].name,
          .bytes = entries_[entry].bytes,
          .crc = crcs_[entry],
          .offset = offsets_[entry],
          .is_streamed = true,
          .is_zip64 = true};
}

std::string ZipWriter::header(std::size_t entry) const {
  const std::int64_t unpadded = offsets_[entry] + record(entry).unpadded_header_bytes();
  std::string out;
  record(entry).append_header(out, round_up(unpadded, limits::kSmallPieceAlignment) - unpadded);
  return out;
}

std::string ZipWriter::descriptor(std::size_t entry) const {
  std::string out;
  record(entry).append_descriptor(out);
  return out;
}

}  // namespace shardkeep
