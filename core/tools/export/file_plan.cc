#include "tools/export/file_plan.h"

#include <algorithm>
#include <map>

namespace shardkeep {
namespace {

/// How many of a tensor's elements each rank supplies.
std::map<int, std::int64_t> elements_by_holder(const Manifest& manifest, int array) {
  std::map<int, std::int64_t> elements;
  for (const MappedPart& part : manifest.as_mapped(array, "").parts) {
    if (part.array == kNone) continue;
    const Pieces& pieces = manifest.layout_of(part.array).pieces;
    for (const int piece : pieces.within(part.map.bounds(Side::Source))) {
      for (const BoxMap& map : clip(part.map, Side::Source, pieces[piece]))
        elements[manifest.stream_of({.array = part.array, .piece = piece}).rank] += map.elements();
    }
  }
  return elements;
}

/// The ranks that write, spread evenly over the candidates and so over the hosts. Each has written
/// nothing yet.
std::map<int, std::int64_t> choose_writers(const Export& job, std::int64_t bytes,
                                           const std::vector<int>& candidates) {
  const std::int64_t by_limit = ceil_div(bytes, job.options->max_shard_bytes.value_or(bytes + 1));
  const std::int64_t wanted = std::max(bytes / limits::kBytesPerExportWriter, by_limit);
  const std::int64_t count =
      job.is_adapter() ? 1 : std::clamp<std::int64_t>(wanted, 1, std::ssize(candidates));
  std::map<int, std::int64_t> loads;
  for (std::int64_t i = 0; i < count; ++i)
    loads[candidates[i * std::ssize(candidates) / count]] = 0;
  return loads;
}

}  // namespace

std::vector<std::vector<NamedArray>> FilePlans::shards() const {
  std::vector<std::vector<NamedArray>> all(files.size());
  std::ranges::transform(files, all.begin(), &File::tensors);
  return all;
}

FilePlans plan_files(const Export& job, const std::vector<NamedArray>& tensors,
                     const std::vector<int>& candidates) {
  std::int64_t bytes = 0;
  for (const NamedArray& tensor : tensors) bytes += job.bytes_of(tensor.array);
  std::map<int, std::int64_t> loads = choose_writers(job, bytes, candidates);
  const std::int64_t fair_share = ceil_div(bytes, std::ssize(loads));
  const auto by_second = [](const auto& one) { return one.second; };

  FilePlans plans;
  std::vector<int> writers(tensors.size(), kNone);
  std::vector<std::map<int, std::int64_t>> holders;
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    const int array = tensors[i].array;
    const auto& held = holders.emplace_back(elements_by_holder(*job.manifest, array));
    const auto most = std::ranges::max_element(held, {}, by_second);
    if (most == held.end() || 2 * most->second <= Box::whole(job.shape_of(array)).elements())
      continue;
    const auto load = loads.find(most->first);
    if (load == loads.end() || load->second >= fair_share) continue;
    writers[i] = load->first;
    load->second += job.bytes_of(array);
  }
  std::map<int, std::vector<NamedArray>> by_writer;
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    if (writers[i] == kNone) {
      const auto least = std::ranges::min_element(loads, {}, by_second);
      writers[i] = least->first;
      least->second += job.bytes_of(tensors[i].array);
    }
    by_writer[writers[i]].push_back(tensors[i]);
    plans.needs_transfers =
        plans.needs_transfers || holders[i].size() > holders[i].count(writers[i]);
  }

  for (const auto& [writer, some] : by_writer) {
    for (std::vector<NamedArray>& shard : cut_into_shards(job, some))
      plans.files.push_back({.name = "", .writer = writer, .tensors = std::move(shard)});
  }
  for (std::size_t i = 0; i < plans.files.size(); ++i)
    plans.files[i].name = shard_name(job, i, plans.files.size());
  return plans;
}

}  // namespace shardkeep
