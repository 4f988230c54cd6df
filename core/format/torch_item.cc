#include "format/torch_item.h"

#include <utility>

#include "base/crc32.h"
#include "base/error.h"
#include "base/limits.h"
#include "format/pickle_writer.h"
#include "geometry/view.h"

namespace shardkeep {
namespace {

using U16 = std::uint16_t;
using U32 = std::uint32_t;

constexpr std::string_view kPickleName = "a/data.pkl";
constexpr std::string_view kElementsName = "a/data/0";
constexpr std::size_t kLocalHeaderBytes = 30;
constexpr std::int64_t kExtraHeaderBytes = 4;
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

std::string end_directory(std::string directory, int entries, std::int64_t offset) {
  const std::size_t bytes = directory.size();
  append_as<U32>(directory += "PK\5\6", 0);
  append_as<U16>(directory, entries);
  append_as<U16>(directory, entries);
  append_as<U32>(directory, bytes);
  append_as<U32>(directory, offset);
  append_as<U16>(directory, 0);
  return directory;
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

/// Version 3 of torch's rebuild function is the one that takes every dtype.
std::string tensor_pickle(const DType& dtype, const Box& box) {
  PickleWriter pickle;
  pickle.global("torch._utils", "_rebuild_tensor_v3");
  pickle.call([&] {
    pickle.persistent_id([&] {
      pickle.string("storage");
      pickle.global("torch.storage", "UntypedStorage");
      pickle.string("0");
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
  return pickle.finish();
}

}  // namespace

std::string torch_dtype_name(const DType& dtype) {
  return dtype.in_torch ? std::string(dtype.name) : "uint" + std::to_string(8 * dtype.size);
}

TensorFrame::TensorFrame(const DType& dtype, const Box& box, std::int64_t file_offset)
    : element_bytes_(box.elements() * dtype.size) {
  append_pickle_and_version(head_, directory_, tensor_pickle(dtype, box));
  header_offset_ = std::ssize(head_);
  const std::int64_t alignment = element_bytes_ >= limits::kAlignedPieceBytes
                                     ? limits::kAlignment
                                     : limits::kSmallPieceAlignment;
  const std::int64_t unpadded = file_offset + header_offset_ + std::int64_t{kLocalHeaderBytes} +
                                std::ssize(kElementsName) + kExtraHeaderBytes;
  const std::int64_t padding = (ceil_div(unpadded, alignment) * alignment) - unpadded;
  append_local_header(head_, {kElementsName, 0, 0, true}, kExtraHeaderBytes + padding);
  append_as<U16>(head_ += "SK", padding);
  head_.append(padding, '\0');
}

std::string TensorFrame::tail(std::uint32_t elements_crc) const {
  const Entry entry{kElementsName, elements_crc, element_bytes_, true};
  std::string descriptor = "PK\7\10";
  append_crc_and_sizes(descriptor, entry);
  std::string directory = directory_;
  append_directory_record(directory, entry, header_offset_);
  const std::int64_t offset = std::ssize(head_) + element_bytes_ + std::ssize(descriptor);
  return descriptor + end_directory(std::move(directory), 3, offset);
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
  item += end_directory(std::move(directory), entries, std::ssize(item));
  return item;
}

}  // namespace shardkeep
