// An item has the entries that torch.load needs: a/data.pkl, a/version, and a/data/<key> for each
// storage. A tensor's elements come last, as their CRC is known only once they are written.
#include "formats/torch/item_writer.h"

#include <utility>

#include "base/crc32.h"
#include "base/error.h"
#include "base/limits.h"
#include "geometry/view.h"

namespace shardkeep {
namespace {

/// Appends an entry to `out`, and its record to `directory`.
void append_entry(std::string& out, std::string& directory, std::string_view name,
                  std::string_view contents) {
  const ZipRecord record{.name = name,
                         .bytes = std::ssize(contents),
                         .crc = crc32(bytes_of(contents)),
                         .offset = std::ssize(out)};
  record.append_to_directory(directory);
  record.append_header(out);
  out += contents;
}

void append_pickle_and_version(std::string& out, std::string& directory, std::string_view pickle) {
  append_entry(out, directory, "a/data.pkl", pickle);
  append_entry(out, directory, "a/version", "3\n");
}

}  // namespace

std::string torch_dtype_name(const DType& dtype) {
  return dtype.in_torch ? std::string(dtype.name) : "uint" + std::to_string(8 * dtype.size);
}

void pickle_tensor(PickleWriter& pickle, const DType& dtype, const Dims& shape,
                   const std::string& key) {
  const Box box = Box::whole(shape);
  // Version 3 of torch's rebuild function is the one that takes every dtype.
  pickle.global("torch._utils", "_rebuild_tensor_v3");
  pickle.call([&] {
    pickle.persistent_id([&] {
      pickle.string("storage");
      pickle.global("torch.storage", "UntypedStorage");
      pickle.string(key);
      pickle.string("cpu");
      pickle.integer(box.elements() * dtype.size);
    });
    pickle.integer(0);  // storage_offset
    pickle.integers(box.sizes);
    Dims strides = View::packed(box, dtype, nullptr).strides;
    for (std::int64_t& stride : strides) stride /= dtype.size;
    pickle.integers(strides);
    pickle.boolean(false);  // requires_grad
    pickle.global("collections", "OrderedDict");
    pickle.call([] {});  // backward_hooks
    pickle.global("torch", torch_dtype_name(dtype));
  });
}

TensorFrame::TensorFrame(const DType& dtype, const Dims& sizes) {
  PickleWriter pickle;
  pickle_tensor(pickle, dtype, sizes, /*key=*/"0");
  append_pickle_and_version(entries_, directory_, pickle.finish());
  elements_ = {.name = "a/data/0",
               .bytes = Box::whole(sizes).elements() * dtype.size,
               .offset = std::ssize(entries_),
               .is_streamed = true};
  unpadded_head_bytes_ = std::ssize(entries_) + elements_.unpadded_header_bytes();
  std::string tail;
  append_tail(tail, /*file_offset=*/0, /*elements_crc=*/0);
  tail_bytes_ = std::ssize(tail);
}

std::int64_t TensorFrame::head_bytes(std::int64_t file_offset) const {
  const std::int64_t alignment = elements_.bytes >= limits::kAlignedPieceBytes
                                     ? limits::kAlignment
                                     : limits::kSmallPieceAlignment;
  return round_up(file_offset + unpadded_head_bytes_, alignment) - file_offset;
}

std::int64_t TensorFrame::item_bytes(std::int64_t file_offset) const {
  return head_bytes(file_offset) + elements_.bytes + tail_bytes_;
}

void TensorFrame::append_head(std::string& out, std::int64_t file_offset) const {
  elements_.append_header(out += entries_, head_bytes(file_offset) - unpadded_head_bytes_);
}

void TensorFrame::append_tail(std::string& out, std::int64_t file_offset,
                              std::uint32_t elements_crc) const {
  ZipRecord elements = elements_;
  elements.crc = elements_crc;
  const std::int64_t start = std::ssize(out);
  elements.append_descriptor(out);
  const std::int64_t directory = std::ssize(out);
  elements.append_to_directory(out += directory_);
  const ZipEnd end{.entries = 3,
                   .directory_offset = head_bytes(file_offset) + elements.bytes + directory - start,
                   .directory_bytes = std::ssize(out) - directory};
  end.append(out);
}

std::string frame_value(std::string_view pickle,
                        const std::vector<std::pair<std::string, std::string>>& storages) {
  std::string item;
  std::string directory;
  append_pickle_and_version(item, directory, pickle);
  for (const auto& [key, contents] : storages)
    append_entry(item, directory, "a/data/" + key, contents);
  const ZipEnd end{.entries = std::ssize(storages) + 2,
                   .directory_offset = std::ssize(item),
                   .directory_bytes = std::ssize(directory)};
  if (!std::in_range<std::uint32_t>(item.size()) || !std::in_range<std::uint16_t>(end.entries)) {
    fail(ErrorCode::Unsupported,
         "one object that is no dict, list or tuple holds more than 4 GiB or 65,000 tensors");
  }
  end.append(item += directory);
  return item;
}

}  // namespace shardkeep
