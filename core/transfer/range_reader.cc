// Opens data files, checks their sizes, and reads ranges of them.
#include "transfer/range_reader.h"

#include <algorithm>

#include "formats/file_kind.h"
#include "formats/format_table.h"
#include "transfer/read_errors.h"

namespace shardkeep {

auto RangeReader::read_with(const FileRange& range, auto read) {
  try {
    if (range.file != open_number_) open(range.file);
    return read(*file_);
  } catch (const Error& error) {
    fail_in_file(error, *store_, *manifest_, range.file);
  }
}

void RangeReader::read(const FileRange& range, std::byte* out) {
  read_with(range,
            [&](FileReader& file) { file.read(range.offset, MutableBytes(out, range.bytes)); });
}

Bytes RangeReader::read_or_lend(const FileRange& range, std::byte* scratch) {
  return read_with(range, [&](FileReader& file) {
    return file.read_or_lend(range.offset, MutableBytes(scratch, range.bytes));
  });
}

void RangeReader::open(int number) {
  open_number_ = kNone;
  file_ = store_->open(manifest_->file_name(number));
  require_size(*file_, *manifest_, number);
  if (is_shared_read_) file_->expect_shared_reads();
  open_number_ = number;
}

void require_size(FileReader& file, const Manifest& manifest, int number) {
  const std::int64_t expected = manifest.files.at(number).size;
  const bool may_be_longer = traits_of(manifest.format).may_have_longer_files;
  if (file.size() == expected || (file.size() > expected && may_be_longer)) return;
  require_no_lfs_pointer(read_range(file, 0, std::min(file.size(), kFileHeadBytes)));
  fail(ErrorCode::Damaged, "it has ", file.size(), " bytes but was saved with ", expected,
       file.size() < expected ? ", so it is truncated" : "");
}

void ensure_capacity(std::shared_ptr<Buffer>& buffer, std::int64_t bytes) {
  if (buffer && buffer->size() >= bytes) return;
  buffer.reset();  // so that the old and the new never take memory together
  buffer =
      std::make_shared<Buffer>(round_up(std::max(bytes, limits::kReadBytes), limits::kBlockBytes));
}

}  // namespace shardkeep
