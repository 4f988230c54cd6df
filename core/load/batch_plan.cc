// Orders and cuts the destinations, and merges the lists of a team's slices into common batches.
#include "load/batch_plan.h"

#include <algorithm>
#include <optional>
#include <span>
#include <unordered_map>

#include "transfer/read_errors.h"

namespace shardkeep {
namespace {

/// The positions of the destinations to read, in stored order. Of tied destinations only the last
/// is read, with a warning if another was to get a different stored array.
std::vector<int> order_reads(const Manifest& manifest, const Destinations& destinations,
                             std::vector<std::string>& warnings) {
  std::vector<int> order;
  std::vector<int> shadowed;
  std::unordered_map<std::string, int> source_by_identity;
  for (int i = static_cast<int>(destinations.arrays.size()); i-- > 0;) {
    const LocalArray& array = destinations.arrays[i];
    const int source = destinations.sources.at(i);
    if (!array.holds_elements()) continue;
    if (std::string identity = array.identity(); !identity.empty()) {
      const auto [entry, is_new] = source_by_identity.emplace(std::move(identity), source);
      if (entry->second != source) shadowed.push_back(source);
      // Tied tensors on a device are each staged, as their framework may have to be told of each.
      if (!is_new && (array.staged_bytes == 0 || entry->second != source)) continue;
    }
    order.push_back(i);
  }
  if (!shadowed.empty()) {
    const std::vector<std::string> all_names = manifest.array_names();
    std::vector<std::string> names;
    names.reserve(shadowed.size());
    for (const int source : shadowed) names.push_back(all_names[source]);
    warnings.push_back(concat("not loading ", short_list(names),
                              ": the tensor is tied to another "
                              "here but was not when saved, and takes the other's values"));
  }
  std::ranges::sort(order, {}, [&](int i) { return destinations.sources[i]; });
  return order;
}

/// The boxes of a shard on a device that a read has to stage. Those leave out what a layout map
/// keeps, as all that is staged is copied to the device.
std::vector<Box> boxes_to_stage(const Manifest& manifest, int source, const LocalArray& array,
                                const Box& shard) {
  const auto& mapped = manifest.arrays[source].mapped;
  if (!mapped) return {shard};
  const auto boxes = array.is_sliceable ? boxes_not_kept(*mapped, shard) : std::nullopt;
  if (boxes) return *boxes;
  const std::string name = manifest.array_names()[source];
  fail({.code = ErrorCode::Unsupported, .key = unquoted_key(name)},
       "the layout map keeps a part of ", name,
       ", but a load can only overwrite this tensor whole; fill that part with zeros instead");
}

std::int64_t first_row(const StagedSlice& slice) {
  const bool is_part = slice.shard != kNone && slice.views.front().box.axes() > 0;
  return is_part ? slice.views.front().box.offsets.front() : 0;
}

using SliceStart = decltype(SliceList::Slice::start);

/// The end of the largest batch that begins at this slice.
std::size_t end_of_batch(const SliceList& list, std::size_t begin) {
  std::size_t end = begin;
  for (std::int64_t filled = 0; end < list.slices.size(); ++end) {
    const std::int64_t bytes = list.slices[end].staged_bytes;
    if (bytes > 0 && filled > 0 && filled + bytes > list.batch_bytes) break;
    filled += bytes;
  }
  return end;
}

/// For each list, the end of those of its slices [taken, fitting) that start before `limit`. If no
/// list has any, then of those that start at the limit too.
std::vector<std::size_t> take_before(const SliceStart& limit, const std::vector<SliceList>& lists,
                                     const std::vector<std::size_t>& taken,
                                     const std::vector<std::size_t>& fitting) {
  for (const SliceStart& bound : {limit, SliceStart(limit.first, limit.second + 1)}) {
    std::vector<std::size_t> ends = taken;
    for (std::size_t i = 0; i < lists.size(); ++i) {
      while (ends[i] < fitting[i] && lists[i].slices[ends[i]].start < bound) ++ends[i];
    }
    if (ends != taken) return ends;
  }
  return fitting;  // a list is not in order, as where two destinations have one source
}

}  // namespace

std::vector<StagedSlice> cut_into_slices(const Manifest& manifest, const Destinations& destinations,
                                         std::int64_t batch_bytes,
                                         std::vector<std::string>& warnings) {
  std::vector<StagedSlice> slices;
  slices.reserve(destinations.arrays.size());
  for (const int number : order_reads(manifest, destinations, warnings)) {
    const LocalArray& array = destinations.arrays[number];
    const int source = destinations.sources[number];
    const bool skips_some = array.staged_bytes > 0 && manifest.arrays[source].has_kept_part();
    if (!skips_some && (!array.is_sliceable || array.staged_bytes <= batch_bytes)) {
      slices.push_back(StagedSlice::whole(number, array));
      continue;
    }
    const std::int64_t elements = std::max(batch_bytes, limits::kReadBytes) / array.dtype->size;
    const std::size_t first = slices.size();
    for (int shard = 0; shard < std::ssize(array.shards); ++shard) {
      for (const Box& part : boxes_to_stage(manifest, source, array, array.shards[shard].box)) {
        for (const Box& box : split(part, elements)) {
          if (!box.empty()) slices.push_back(StagedSlice::of_box(number, *array.dtype, shard, box));
        }
      }
    }
    std::ranges::sort(std::span(slices).subspan(first), {}, [](const StagedSlice& slice) {
      return std::tuple(first_row(slice), slice.shard, slice.views.front().box.offsets);
    });
  }
  return slices;
}

SliceList SliceList::of(const std::vector<StagedSlice>& slices, const Destinations& destinations,
                        std::int64_t batch_bytes) {
  SliceList list{.batch_bytes = batch_bytes};
  list.slices.reserve(slices.size());
  for (const StagedSlice& slice : slices) {
    list.slices.push_back({.start = {destinations.sources[slice.array], first_row(slice)},
                           .staged_bytes = slice.staged_bytes});
  }
  return list;
}

std::vector<std::vector<std::size_t>> align_batches(const std::vector<SliceList>& lists) {
  std::vector<std::vector<std::size_t>> ends(lists.size());
  std::vector<std::size_t> taken(lists.size());
  for (bool has_more = true; has_more;) {
    // A batch ends where the first of the lists has no more room.
    std::vector<std::size_t> fitting(lists.size());
    std::optional<SliceStart> limit;
    for (std::size_t i = 0; i < lists.size(); ++i) {
      fitting[i] = end_of_batch(lists[i], taken[i]);
      if (fitting[i] == lists[i].slices.size()) continue;
      const SliceStart& start = lists[i].slices[fitting[i]].start;
      limit = std::min(limit.value_or(start), start);
    }
    taken = limit ? take_before(*limit, lists, taken, fitting) : fitting;
    for (std::size_t i = 0; i < lists.size(); ++i) ends[i].push_back(taken[i]);
    has_more = limit.has_value();
  }
  return ends;
}

}  // namespace shardkeep
