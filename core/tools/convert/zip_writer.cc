#include "tools/convert/zip_writer.h"

#include <algorithm>

#include "base/crc32.h"
#include "base/error.h"

namespace shardkeep {
namespace {

using U16 = std::uint16_t;
using U32 = std::uint32_t;
using U64 = std::uint64_t;

constexpr std::int64_t kSeeZip64 = 0xFFFFFFFF;
constexpr U16 kZip64Version = 45;

/// From the version that it needs up to the checksum.
void append_kind(std::string& out, std::uint32_t crc) {
  constexpr U16 kHasDescriptor = 8;
  constexpr U16 kFirstOfJanuary1980 = 0x21;
  append_as<U16>(out, kZip64Version);
  append_as<U16>(out, kHasDescriptor);
  append_as<U32>(out, 0);  // no compression; midnight
  append_as<U16>(out, kFirstOfJanuary1980);
  append_as<U32>(out, crc);
}

/// The extra field with those numbers that 32 bits cannot hold.
std::string zip64_field(std::initializer_list<std::int64_t> numbers) {
  std::string large;
  for (const std::int64_t number : numbers) {
    if (number >= kSeeZip64) append_as<U64>(large, number);
  }
  if (large.empty()) return "";
  std::string field;
  append_as<U16>(field, 1);
  append_as<U16>(field, large.size());
  return field + large;
}

}  // namespace

ZipWriter::ZipWriter(std::vector<Entry> entries)
    : entries_(std::move(entries)), offsets_{0}, crcs_(entries_.size()) {
  for (std::size_t i = 0; i < entries_.size(); ++i) {
    offsets_.push_back(offsets_[i] + std::ssize(header(i, offsets_[i])) + entries_[i].bytes +
                       std::ssize(descriptor(i)));
  }
}

std::int64_t ZipWriter::size() const { return offsets_.back() + std::ssize(directory()); }

void ZipWriter::append(FileWriter& file, Bytes data) {
  for (; current_ < entries_.size(); ++current_) {
    if (left_ < 0) {
      write(file, bytes_of(header(current_, offsets_[current_])));
      left_ = entries_[current_].bytes;
    }
    while (left_ > 0 &&
           !data.empty()) {  // in parts that stay in the cache from the checksum to the copy
      const Bytes part = data.first(std::min({left_, std::ssize(data), limits::kWriteBytes}));
      crcs_[current_] = crc32(part, crcs_[current_]);
      write(file, part);
      data = data.subspan(part.size());
      left_ -= std::ssize(part);
    }
    if (left_ > 0) return;
    left_ = -1;
    write(file, bytes_of(descriptor(current_)));
    if (current_ + 1 == entries_.size()) write_directory(file);
  }
  if (!data.empty())
    fail("a zip was given more than it was planned for; this is a bug in shardkeep");
}

void ZipWriter::write(FileWriter& file, Bytes data) {
  written_.add(data);
  file.append(data);
}

void ZipWriter::write_directory(FileWriter& file) {
  std::string text = directory();
  written_.add(bytes_of(text));
  fill_stamp(text, written_.hex());
  file.append(bytes_of(text));
}

std::string ZipWriter::header(std::size_t entry, std::int64_t offset) const {
  constexpr std::int64_t kFixedBytes = 30 + 4;  // with the head of the field that pads
  const auto& [name, bytes] = entries_[entry];
  std::string extra = zip64_field({bytes, bytes});
  const std::int64_t unpadded = offset + kFixedBytes + std::ssize(name) + std::ssize(extra);
  const std::int64_t padding = round_up(unpadded, limits::kSmallPieceAlignment) - unpadded;
  append_as<U16>(extra += "SK", padding);
  extra.append(padding, '\0');
  std::string out = "PK\3\4";
  append_kind(out, 0);
  append_as<U64>(out, bytes >= kSeeZip64 ? ~U64{0} : 0);
  append_as<U16>(out, name.size());
  append_as<U16>(out, extra.size());
  return out + name + extra;
}

std::string ZipWriter::descriptor(std::size_t entry) const {
  std::string out;
  append_as<U32>(out += "PK\7\10", crcs_[entry]);
  const std::int64_t bytes = entries_[entry].bytes;
  for (int i = 0; i < 2; ++i)
    bytes >= kSeeZip64 ? append_as<U64>(out, bytes) : append_as<U32>(out, bytes);
  return out;
}

std::string ZipWriter::directory() const {
  std::string out;
  for (std::size_t i = 0; i < entries_.size(); ++i) {
    const auto& [name, bytes] = entries_[i];
    const std::string extra = zip64_field({bytes, bytes, offsets_[i]});
    append_as<U16>(out += "PK\1\2", kZip64Version);
    append_kind(out, crcs_[i]);
    append_as<U32>(out, std::min(bytes, kSeeZip64));
    append_as<U32>(out, std::min(bytes, kSeeZip64));
    append_as<U16>(out, name.size());
    append_as<U16>(out, extra.size());
    const std::string comment = i + 1 == entries_.size() ? blank_stamp() : "";
    append_as<U16>(out, comment.size());
    out.append(8, '\0');  // no disk number or attributes
    append_as<U32>(out, std::min(offsets_[i], kSeeZip64));
    ((out += name) += extra) += comment;
  }
  const std::int64_t bytes = std::ssize(out);
  const std::int64_t count = std::ssize(entries_);
  append_as<U64>(out += "PK\6\6", 44);  // what follows of this record
  append_as<U16>(out, kZip64Version);
  append_as<U16>(out, kZip64Version);
  for (const std::int64_t number : {std::int64_t{0}, count, count, bytes, offsets_.back()})
    append_as<U64>(out, number);
  append_as<U32>(out += "PK\6\7", 0);
  append_as<U64>(out, offsets_.back() + bytes);
  append_as<U32>(out, 1);  // disks
  append_as<U32>(out += "PK\5\6", 0);
  for (int i = 0; i < 2; ++i) append_as<U16>(out, std::min<std::int64_t>(count, 0xFFFF));
  append_as<U32>(out, std::min(bytes, kSeeZip64));
  append_as<U32>(out, std::min(offsets_.back(), kSeeZip64));
  append_as<U16>(out, 0);
  return out;
}

}  // namespace shardkeep
