#include "engine/checkpoint.h"

#include <algorithm>
#include <mutex>
#include <set>
#include <unordered_map>
#include <unordered_set>

#include "base/crc32.h"
#include "engine/directory.h"
#include "engine/fetch.h"
#include "geometry/cast.h"

namespace shardkeep {
namespace {

/// Joins one list of every rank's findings, keeping the order and each item once.
template <typename T>
void join(const std::vector<Findings>& all, std::vector<T> Findings::* list, Findings& joined) {
  std::unordered_set<T> seen;
  for (const Findings& findings : all) {
    for (const T& item : findings.*list) {
      if (seen.insert(item).second) (joined.*list).push_back(item);
    }
  }
}

/// The destinations to read, in stored order. Of tied ones only the last is read: they are one.
std::vector<int> order_reads(const Manifest& manifest, const Destinations& destinations,
                             std::vector<std::string>& warnings) {
  std::vector<int> order;
  std::vector<int> shadowed;
  std::unordered_map<std::string, int> source_by_identity;
  for (int i = static_cast<int>(destinations.arrays.size()); i-- > 0;) {
    const LocalArray& array = destinations.arrays[i];
    const int source = destinations.sources.at(i);
    const DType& stored = *manifest.arrays.at(source).dtype;
    const auto fits = [&](const View& shard) { return lies_within(shard.box, array.shape); };
    if (array.shape != manifest.layout_of(source).shape ||
        !std::ranges::all_of(array.shards, fits) ||
        (array.dtype != &stored && !can_cast(stored, *array.dtype))) {
      fail("a destination does not fit ", manifest.array_names()[source]);
    }
    if (!array.holds_elements()) continue;
    if (array.staged_bytes == 0) {
      const auto [entry, is_new] = source_by_identity.emplace(array.identity(), source);
      if (entry->second != source) shadowed.push_back(source);
      if (!is_new) continue;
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

std::vector<Want> wants_of(const Destinations& destinations, std::span<const int> chosen) {
  std::vector<Want> wants;
  for (const int i : chosen) {
    for (const View& shard : destinations.arrays[i].shards) {
      wants.push_back({destinations.sources[i], &shard});
    }
  }
  return wants;
}

}  // namespace

Checkpoint::Checkpoint(Store& store, Survey found)
    : store_(&store), availability_(std::move(found.availability)) {
  if (!found.manifest) {
    fail("stock DCP wrote this checkpoint; load it with shardkeep.dcp.load or stock DCP");
  }
  manifest_ = std::move(*found.manifest);
}

std::vector<ResultNode> Checkpoint::match(Session& session, const State& target,
                                          const MatchOptions& options,
                                          std::vector<std::string>& warnings) const {
  session.enter("checking the state");
  check_shards(target);
  Match match = match_state(manifest_, target, {session.rank(), session.size()}, options);
  if (session.exchange(static_cast<int>(match.findings.has_moved),
                       [](const auto& all) { return std::ranges::max(all) > 0; })) {
    match = match_state(manifest_, target, {session.rank(), session.size(), true}, options);
  }
  Findings joined;
  const std::vector<int> doubtful = session.exchange(match.findings, [&](const auto& all) {
    for (const auto list : {&Findings::errors, &Findings::missing, &Findings::cast,
                            &Findings::from_lowest_rank, &Findings::by_number}) {
      join(all, list, joined);
    }
    join(all, &Findings::passed_over, joined);
    joined.has_match = std::ranges::any_of(all, &Findings::has_match);
    return joined.passed_over;
  });
  std::vector<int> asked;
  std::ranges::copy_if(doubtful, std::back_inserter(asked),
                       [&](int node) { return match.asked[node]; });
  warnings = session.exchange(asked, [&](const auto& all) {
    std::unordered_set<int> by_any;
    for (const std::vector<int>& nodes : all) by_any.insert(nodes.begin(), nodes.end());
    std::erase_if(joined.passed_over, [&](int node) { return by_any.contains(node); });
    return judge(manifest_, joined, options);
  });
  return std::move(match.result);
}

void Checkpoint::read(Session& session, Destinations& destinations, Stager* stager,
                      std::int64_t memory, std::vector<std::string>& warnings) {
  session.enter("reading data");
  const std::vector<int> order = order_reads(manifest_, destinations, warnings);
  try {
    read_indexes(session, wants_of(destinations, order), memory);
    session.barrier();
    fill(session, destinations, order, stager, memory);
  } catch (const Error& error) {
    if (error.cause() == Cause::NotFound && find_successor(*store_, manifest_.id)) {
      fail("a newer save replaced the checkpoint while it was being read; load it again");
    }
    throw;
  }
}

void Checkpoint::fill(Session& session, Destinations& destinations, const std::vector<int>& order,
                      Stager* stager, std::int64_t memory) {
  Waves waves(destinations.arrays, order, stager, memory - fetch_buffer_bytes(memory));
  std::size_t turns = waves.all().size();
  if (availability_.is_partial()) {  // a rank that is done must go on serving its peers
    turns = session.exchange(turns, [](const auto& all) { return std::ranges::max(all); });
  }
  for (std::size_t turn = 0; turn < turns; ++turn) {
    session.poll()();
    const Waves::Wave wave = turn < waves.all().size() ? waves.all()[turn] : Waves::Wave{};
    waves.stage(wave);
    const auto chosen = std::span(order).subspan(wave.begin, wave.end - wave.begin);
    fetch(session, *store_, manifest_, availability_,
          {plan_reads(manifest_, indexes_, wants_of(destinations, chosen)),
           [this](const Read& read, Bytes bytes) { verify_and_scatter(read, bytes); }},
          memory);
    waves.release(wave);
  }
}

void Checkpoint::read_indexes(Session& session, const std::vector<Want>& wants,
                              std::int64_t memory) {
  Fetch request;
  for (const int number : files_needed(manifest_, wants)) {
    const DataFile& file = manifest_.files[number];
    if (is_lost(number)) fail_for_lost_files();
    if (indexes_.contains(number)) continue;
    request.reads.push_back({{number, file.index_offset, file.size - file.index_offset}, {}});
  }
  std::mutex mutex;
  request.deliver = [&](const Read& read, Bytes bytes) {
    try {
      FileIndex index(manifest_, read.range.file, bytes);
      const std::scoped_lock lock(mutex);
      indexes_.emplace(read.range.file, std::move(index));
    } catch (const Error& error) {
      fail_in_file(error, *store_, manifest_, read.range.file);
    }
  };
  fetch(session, *store_, manifest_, availability_, request, memory);
}

bool Checkpoint::is_lost(int file) const {
  const int writer = manifest_.files[file].stream.rank;
  return availability_.source(file, writer, 0) == kNone;
}

void Checkpoint::fail_for_lost_files() const {
  std::set<int> lost;
  std::vector<std::string> names;
  for (int file = 0; file < std::ssize(manifest_.files); ++file) {
    if (!is_lost(file)) continue;
    lost.insert(file);
    names.push_back(concat(data_file_name(manifest_.id, file), " (written by rank ",
                           manifest_.files[file].stream.rank, ")"));
  }
  throw Error(concat("no rank can find ", short_list(names), ", so data of ",
                     short_list(manifest_.names_in_files(lost)),
                     " is lost. If each host saved to a directory of its own, load on all those "
                     "hosts, or copy their directories into one"),
              Cause::NotFound);
}

void Checkpoint::verify_and_scatter(const Read& read, Bytes bytes) const {
  const FileIndex& index = indexes_.at(read.range.file);
  const std::int64_t block = manifest_.block_bytes;
  for (const Read::Span& span : read.spans) {
    const PieceId id = span.piece->id;
    const Bytes data = bytes.subspan(span.piece->offset + span.begin - read.range.offset);
    for (std::int64_t at = span.begin; at < span.end; at += block) {
      if (crc32(data.subspan(at - span.begin, std::min(block, span.end - at))) !=
          index.block_crc(*span.piece, at / block)) {
        fail_damaged(store_->path_of(data_file_name(manifest_.id, read.range.file)),
                     " is damaged: the block at byte ", span.piece->offset + at, ", a part of ",
                     manifest_.array_names()[id.array],
                     ", fails its checksum; restore the file, or load an earlier checkpoint");
      }
    }
    if (read.in_place != nullptr) continue;
    const PackedRange range{&manifest_.box_of(id), manifest_.arrays[id.array].dtype, span.begin,
                            span.end};
    for (const View* target : span.targets) unpack(data.data(), range, *target);
  }
}

}  // namespace shardkeep
