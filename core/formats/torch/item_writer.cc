#include "formats/torch/item_writer.h"

#include <utility>

#include "base/crc32.h"
#include "base/error.h"
#include "base/limits.h"
#include "geometry/view.h"

namespace shardkeep {
namespace {

using U16 = std::uint16_t;
using U32 = std::uint32_t;

constexpr std::string_view kPickleName = "a/data.pkl";
constexpr std::string_view kElementsName = "a/data/0";
constexpr std::int64_t kExtraHeaderBytes = 4;
constexpr std::int64_t kElementsHeaderBytes = 30 + std::ssize(kElementsName) + kExtraHeaderBytes;
constexpr U16 kZipVersion = 20;

struct Entry {
  std::string_view name;
  U32 crc = 0;
  std::int64_t bytes = 0;
  /// The CRC and size follow the data, as a file is written front to back.
  bool deferred = false;
};

void append_crc_and_sizes(std::string& out, const Entry& entry) {
  append_as<U32>(out, entry.crc);
  append_as<U32>(out, entry.bytes);
  append_as<U32>(out, entry.bytes);
}

/// The fields that a local header and a central directory record share.
void append_common_fields(std::string& out, const Entry& entry, std::int64_t extra_bytes) {
  constexpr U16 kFirstOfJanuary1980 = 0x21;
  append_as<U16>(out, kZipVersion);
  append_as<U16>(out, entry.deferred ? 8 : 0);
  append_as<U32>(out, 0);  // no compression; midnight
  append_as<U16>(out, kFirstOfJanuary1980);
  append_crc_and_sizes(out, entry);
  append_as<U16>(out, entry.name.size());
  append_as<U16>(out, extra_bytes);
}

void append_local_header(std::string& out, const Entry& entry, std::int64_t extra_bytes) {
  append_common_fields(out += "PK\3\4", entry, extra_bytes);
  out += entry.name;
}

void append_directory_record(std::string& out, const Entry& entry, std::int64_t header_offset) {
  append_as<U16>(out += "PK\1\2", kZipVersion);
  append_common_fields(out, entry, 0);
  out.append(10, '\0');  // no comment, disk number or attributes
  append_as<U32>(out, header_offset);
  out += entry.name;
}

void append_end_of_directory(std::string& out, int entries, std::size_t bytes,
                             std::int64_t offset) {
  append_as<U32>(out += "PK\5\6", 0);
  append_as<U16>(out, entries);
  append_as<U16>(out, entries);
  append_as<U32>(out, bytes);
  append_as<U32>(out, offset);
  append_as<U16>(out, 0);
}

void append_entry(std::string& out, std::string& directory, std::string_view name,
                  std::string_view contents) {
  const Entry entry{name, crc32(bytes_of(contents)), std::ssize(contents)};
  append_directory_record(directory, entry, std::ssize(out));
  append_local_header(out, entry, 0);
  out += contents;
}

void append_pickle_and_version(std::string& out, std::string& directory, std::string_view pickle) {
  append_entry(out, directory, kPickleName, pickle);
  append_entry(out, directory, "a/version", "3\n");
}

}  // namespace

std::string torch_dtype_name(const DType& dtype) {
  return dtype.in_torch ? std::string(dtype.name) : "uint" + std::to_string(8 * dtype.size);
}

// Version 3 of torch's rebuild function is the one that takes every dtype.
void pickle_tensor(PickleWriter& pickle, const DType& dtype, const Dims& shape,
                   const std::string& key) {
  const Box box = Box::whole(shape);
  pickle.global("torch._utils", "_rebuild_tensor_v3");
  pickle.call([&] {
    pickle.persistent_id([&] {
      pickle.string("storage");
      pickle.global("torch.storage", "UntypedStorage");
      pickle.string(key);
      pickle.string("cpu");
      pickle.integer(box.elements() * dtype.size);
    });
    pickle.integer(0);
    pickle.integers(box.sizes);
    Dims strides = View::packed(box, dtype, nullptr).strides;
    for (std::int64_t& stride : strides) stride /= dtype.size;
    pickle.integers(strides);
    pickle.boolean(false);
    pickle.global("collections", "OrderedDict");
    pickle.call([] {});
    pickle.global("torch", torch_dtype_name(dtype));
  });
}

TensorFrame::TensorFrame(const DType& dtype, const Dims& sizes)
    : element_bytes_(Box::whole(sizes).elements() * dtype.size) {
  PickleWriter pickle;
  pickle_tensor(pickle, dtype, sizes, "0");
  append_pickle_and_version(entries_, directory_, pickle.finish());
  std::string tail;
  append_tail(tail, 0, 0);
  tail_bytes_ = std::ssize(tail);
}

std::int64_t TensorFrame::head_bytes(std::int64_t file_offset) const {
  const std::int64_t alignment = element_bytes_ >= limits::kAlignedPieceBytes
                                     ? limits::kAlignment
                                     : limits::kSmallPieceAlignment;
  return round_up(file_offset + std::ssize(entries_) + kElementsHeaderBytes, alignment) -
         file_offset;
}

std::int64_t TensorFrame::item_bytes(std::int64_t file_offset) const {
  return head_bytes(file_offset) + element_bytes_ + tail_bytes_;
}

void TensorFrame::append_head(std::string& out, std::int64_t file_offset) const {
  const std::int64_t padding =
      head_bytes(file_offset) - std::ssize(entries_) - kElementsHeaderBytes;
  append_local_header(out += entries_, {kElementsName, 0, 0, true}, kExtraHeaderBytes + padding);
  append_as<U16>(out += "SK", padding);
  out.append(padding, '\0');
}

void TensorFrame::append_tail(std::string& out, std::int64_t file_offset,
                              std::uint32_t elements_crc) const {
  const Entry entry{kElementsName, elements_crc, element_bytes_, true};
  const std::int64_t start = std::ssize(out);
  append_crc_and_sizes(out += "PK\7\10", entry);
  const std::int64_t directory = std::ssize(out);
  append_directory_record(out += directory_, entry, std::ssize(entries_));
  append_end_of_directory(out, 3, out.size() - directory,
                          head_bytes(file_offset) + element_bytes_ + directory - start);
}

std::string frame_value(std::string_view pickle,
                        const std::vector<std::pair<std::string, std::string>>& storages) {
  std::string item;
  std::string directory;
  append_pickle_and_version(item, directory, pickle);
  for (const auto& [key, contents] : storages)
    append_entry(item, directory, "a/data/" + key, contents);
  const auto entries = static_cast<int>(storages.size()) + 2;
  if (!std::in_range<U32>(item.size()) || !std::in_range<U16>(entries)) {
    fail("one object that is no dict, list or tuple holds more than 4 GiB or 65,000 tensors");
  }
  const std::int64_t offset = std::ssize(item);
  append_end_of_directory(item += directory, entries, directory.size(), offset);
  return item;
}

}  // namespace shardkeep
