#include "load/map/mapped_reads.h"

#include <algorithm>
#include <map>

#include "geometry/tiling.h"
#include "load/map/quantized.h"

namespace shardkeep {
namespace {

/// The smallest box that has the source's side of all these maps, of which there must be some.
Box source_bounds(const std::vector<BoxMap>& maps) {
  Box all = maps.front().bounds(Side::Source);
  for (const BoxMap& map : maps) {
    const Box box = map.bounds(Side::Source);
    for (std::size_t axis = 0; axis < all.axes(); ++axis) {
      const std::int64_t end = std::max(all.end(axis), box.end(axis));
      all.offsets[axis] = std::min(all.offsets[axis], box.offsets[axis]);
      all.sizes[axis] = end - all.offsets[axis];
    }
  }
  return all;
}

/// Maps, grouped by the array that they take from and by whether they dequantize it.
struct MapsBySource {
  struct Group {
    const MappedPart* like = nullptr;
    std::vector<BoxMap> maps;
  };
  std::map<std::pair<int, bool>, Group> groups;

  void add(const MappedPart& part, BoxMap map) {
    Group& group = groups[{part.array, part.scaling.has_value()}];
    group.like = &part;
    group.maps.push_back(std::move(map));
  }
};

/// A slab for a box of a part's source, without memory or uses.
MappedReads::Slab slab_for(const Manifest& manifest, const MappedPart& part, const Box& box) {
  const auto read_of = [&](int array, const Box& stored) {
    return ArrayRead{.array = array,
                     .view = View::packed(stored, *manifest.arrays[array].dtype, nullptr)};
  };
  if (!part.scaling) return {.elements = box, .reads = {read_of(part.array, box)}};
  const QuantizedBoxes boxes = QuantizedBoxes::of(manifest, *part.scaling, box);
  return {
      .scaling = part.scaling,
      .elements = boxes.elements,
      .reads = {read_of(part.array, boxes.stored), read_of(part.scaling->scales, boxes.scales)}};
}

std::int64_t room_for(const ArrayRead& read) {
  return round_up(read.view.bytes(), limits::kStagingAlignment);
}

std::int64_t room_for(const MappedReads::Slab& slab) {
  std::int64_t bytes = 0;
  for (const ArrayRead& read : slab.reads) bytes += room_for(read);
  return bytes;
}

}  // namespace

std::vector<ArrayRead> sources_of(const Manifest& manifest, const MappedTensor& tensor,
                                  const Box& box) {
  MapsBySource by_source;
  for (const MappedPart& part : tensor.parts) {
    if (part.kind != MappedPart::Kind::Stored) continue;
    for (BoxMap& map : clip(part.map, Side::Result, box)) by_source.add(part, std::move(map));
  }
  std::vector<ArrayRead> reads;
  for (const auto& [source, some] : by_source.groups) {
    std::ranges::move(slab_for(manifest, *some.like, source_bounds(some.maps)).reads,
                      std::back_inserter(reads));
  }
  return reads;
}

std::optional<std::vector<Box>> boxes_not_kept(const MappedTensor& tensor, const Box& box) {
  std::vector<Box> kept;
  for (const MappedPart& part : tensor.parts) {
    if (part.kind != MappedPart::Kind::Kept) continue;
    for (const BoxMap& map : clip(part.map, Side::Result, box)) {
      if (kept.emplace_back(map.bounds(Side::Result)).elements() != map.elements())
        return std::nullopt;
    }
  }
  if (kept.empty()) return std::vector{box};
  std::vector<Box> rest;
  for (const TilingFault& gap : find_tiling_faults(box, kept)) rest.push_back(gap.where);
  return rest;
}

void MappedReads::Slab::deliver() const {
  View source = reads.front().view;
  std::optional<Buffer> numbers;
  if (scaling) {
    const DType& float32 = dtype_named("float32");
    source =
        View::packed(elements, float32, numbers.emplace(elements.elements() * float32.size).data());
    compute_dequantized(*scaling, reads.front().view, reads.back().view, source);
  }
  for (const auto& [map, view] : uses) copy_mapped(map, source, *view);
}

void MappedReads::add(const MappedTensor& tensor, const View& view) {
  // Parts of one array share its slabs, so that even and odd rows are read only once.
  MapsBySource buffered;
  for (const MappedPart& part : tensor.parts) {
    if (part.kind == MappedPart::Kind::Kept) continue;
    for (BoxMap& map : clip(part.map, Side::Result, view.box)) {
      if (part.kind == MappedPart::Kind::Zeros) {
        zeros_.emplace_back(std::move(map), &view);
      } else if (auto seen = part.scaling ? std::nullopt : as_view_of_source(map, view)) {
        direct_.push_back({.array = part.array, .view = std::move(*seen)});
      } else {
        buffered.add(part, std::move(map));
      }
    }
  }
  for (const auto& [source, some] : buffered.groups) add_slabs(*some.like, some.maps, view);
}

void MappedReads::add_slabs(const MappedPart& like, const std::vector<BoxMap>& maps,
                            const View& view) {
  for (const Box& box : split(source_bounds(maps), limits::kMappedSlabElements)) {
    std::vector<BoxMap> within;
    for (const BoxMap& map : maps)
      std::ranges::move(clip(map, Side::Source, box), std::back_inserter(within));
    if (within.empty()) continue;
    Slab& slab = slabs_.emplace_back(slab_for(*manifest_, like, source_bounds(within)));
    for (BoxMap& map : within) slab.uses.emplace_back(std::move(map), &view);
  }
}

std::int64_t MappedReads::buffer_bytes(std::int64_t budget) const {
  std::int64_t total = 0;
  std::int64_t largest = 0;
  for (const Slab& slab : slabs_) {
    total += room_for(slab);
    largest = std::max(largest, room_for(slab));
  }
  return std::max(std::min(total, budget), largest);
}

std::vector<std::span<const MappedReads::Slab>> MappedReads::rounds(const Buffer& buffer) {
  std::vector<std::span<const Slab>> rounds;
  std::int64_t used = 0;
  for (Slab& slab : slabs_) {
    if (rounds.empty() || used + room_for(slab) > buffer.size()) {
      rounds.emplace_back(&slab, 0);
      used = 0;
    }
    rounds.back() = {rounds.back().data(), rounds.back().size() + 1};
    for (ArrayRead& read : slab.reads) {
      read.view.data = buffer.data() + used;
      used += room_for(read);
    }
  }
  return rounds;
}

void MappedReads::write_zeros() const {
  for (const auto& [map, view] : zeros_) fill_with_zeros(map, *view);
}

}  // namespace shardkeep
