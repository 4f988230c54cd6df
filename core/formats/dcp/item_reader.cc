// Reads an item's zip directory and pickle, to find its elements.
#include "formats/dcp/item_reader.h"

#include "base/limits.h"
#include "formats/torch/torch_file.h"
#include "formats/torch/torch_tensor.h"
#include "formats/torch/zip.h"
#include "formats/zstd.h"
#include "geometry/cast.h"

namespace shardkeep {
namespace {

/// Thrown for a read between the windows. All that describes a plain tensor lies within them, so
/// the item is then something else, and has to be unpickled whole.
struct OutsideWindows : std::exception {};

/// Throws unless the item that begins with `head` is a zip.
void require_zip(std::string_view head) {
  if (Zip::begins(head)) return;
  if (head.size() > 9 && head.substr(8).starts_with("{\"")) {
    fail(ErrorCode::Unsupported,
         "it was written with serialization_format=SAFETENSORS, which stock DCP cannot load "
         "either; cut the safetensors part out of each data file, and load those");
  }
  fail_damaged("it is damaged, or is not the file that the index describes: no zip begins there");
}

/// The placement of an item that has to be unpickled whole.
Placement pickled_item(std::int64_t size) {
  return {.form = Placement::Form::Pickled, .extent = {.bytes = size}};
}

/// The placement of a chunk within its item, which is `zip` and has `size` bytes.
Placement place(const Zip& zip, std::int64_t size, const Box& box, const DType& dtype) {
  const std::string bytes = read_torch_pickle(zip);
  const Pickle pickle(bytes);
  const auto tensor = TorchTensor::of(pickle.root());
  if (!tensor || !tensor->storage) return pickled_item(size);
  // A planner may have padded the chunk, or given it another dtype than it declared.
  if (!lies_within(Box::whole(box.sizes), tensor->shape) ||
      (tensor->elements.dtype != &dtype && !can_cast(*tensor->elements.dtype, dtype))) {
    fail_damaged("it has ", tensor->elements.dtype->name, " ", shape_text(tensor->shape),
                 " where the index says ", dtype.name, " ", shape_text(box.sizes),
                 ", so the two come from different saves");
  }
  return {.extent = locate_storage(zip, *tensor->storage), .elements = tensor->elements};
}

/// As place(), from just the two ends of the item.
Placement open_by_windows(std::int64_t size, const std::string& head, const std::string& tail,
                          const Box& box, const DType& dtype) {
  require_zip(head);
  const std::int64_t tail_start = size - std::ssize(tail);
  try {
    const Zip zip(size, [&](std::int64_t offset, std::int64_t length) {
      if (offset + length <= std::ssize(head)) return head.substr(offset, length);
      if (offset >= tail_start) return tail.substr(offset - tail_start, length);
      throw OutsideWindows();
    });
    return place(zip, size, box, dtype);
  } catch (const OutsideWindows&) {
    return pickled_item(size);
  }
}

}  // namespace

std::vector<Extent> item_windows(const Placement& item) {
  const auto [file, offset, bytes, crc] = item.extent;
  constexpr std::int64_t kWindow = limits::kItemWindowBytes;
  if (item.is_compressed || bytes <= limits::kBlockBytes) return {item.extent};
  return {{.file = file, .offset = offset, .bytes = kWindow},
          {.file = file, .offset = offset + bytes - kWindow, .bytes = kWindow}};
}

Placement open_item(std::string_view item, const Box& box, const DType& dtype) {
  require_zip(item);
  verify_zip(item);
  return place(Zip(item), std::ssize(item), box, dtype);
}

Placement open_item(const Placement& item, const std::vector<std::string>& windows, const Box& box,
                    const DType& dtype) {
  if (item.is_compressed) {
    Placement opened = item;
    const std::string plain = decompress_zstd(windows.front(), box.elements() * dtype.size);
    opened.form = open_item(plain, box, dtype).form;
    return opened;
  }
  Placement opened = windows.size() == 1
                         ? open_item(windows.front(), box, dtype)
                         : open_by_windows(item.extent.bytes, windows[0], windows[1], box, dtype);
  opened.extent.file = item.extent.file;
  opened.extent.offset += item.extent.offset;
  return opened;
}

}  // namespace shardkeep
