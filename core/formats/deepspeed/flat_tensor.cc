// Turns ranges of a flattened tensor into boxes.
#include "formats/deepspeed/flat_tensor.h"

#include <algorithm>

#include "geometry/view.h"

namespace shardkeep {

std::optional<FlatTensor> FlatTensor::of(const TorchFile& file, const PickleObject* object) {
  if (object == nullptr) return std::nullopt;
  return file.naming_errors([&]() -> std::optional<FlatTensor> {
    const auto tensor = TorchTensor::of(*object);
    if (!tensor || !tensor->storage || tensor->shape.size() != 1) return std::nullopt;
    const std::int64_t length = tensor->shape[0];
    if (length > 1 && tensor->elements.strides[0] != tensor->elements.dtype->size)
      return std::nullopt;
    return FlatTensor{.length = length, .placement = file.place(*tensor)};
  });
}

void FlatTensor::add_range(const Dims& shape, std::int64_t begin, std::int64_t end,
                           std::int64_t first, ManifestBuilder::Placements& pieces) const {
  if (begin >= end) return;
  for_each_box_in_range(Box::whole(shape), begin, end, [&](const Box& box, std::int64_t at) {
    Placement& piece = pieces.emplace(box, placement).first->second;
    piece.elements.start += (first + at - begin) * dtype().size;
    piece.elements.strides = View::packed(box, dtype(), nullptr).strides;
  });
}

ManifestBuilder::Placements zero3_pieces(const Dims& shape, const std::vector<FlatTensor>& by_rank,
                                         std::int64_t first) {
  const std::int64_t elements = Box::whole(shape).elements();
  const std::int64_t share = zero3_share(shape, std::ssize(by_rank));
  ManifestBuilder::Placements pieces;
  std::int64_t begin = 0;
  for (const FlatTensor& flat : by_rank) {
    flat.add_range(shape, begin, std::min(begin + share, elements), first, pieces);
    begin += share;
  }
  return pieces;
}

}  // namespace shardkeep
