#include "engine/second_copy.h"

#include <algorithm>
#include <map>

#include "engine/directory.h"
#include "engine/fetch.h"
#include "format/file_names.h"

namespace shardkeep {
namespace {

/// For each file, a rank that lacks it, or kNone. A host's files go to the next such host, on
/// another machine if there is one, and there to the rank in the writer's position.
std::vector<int> choose_receivers(const Manifest& manifest,
                                  const std::vector<std::string>& machines,
                                  const Availability& availability) {
  const std::vector<int>& leaders = availability.leaders();
  std::vector<Ranks> hosts;
  std::vector<std::pair<std::size_t, std::size_t>> seats;  // by rank: its host, and its place there
  for (int rank = 0; rank < std::ssize(leaders); ++rank) {
    if (leaders[rank] == rank) hosts.emplace_back();
    const std::size_t host = leaders[rank] == rank ? hosts.size() - 1 : seats[leaders[rank]].first;
    seats.emplace_back(host, hosts[host].size());
    hosts[host].push_back(rank);
  }
  std::vector<int> receivers(manifest.files.size(), kNone);
  for (int file = 0; file < std::ssize(receivers); ++file) {
    const int writer = manifest.files[file].stream.rank;
    const auto [home, place] = seats[writer];
    for (std::size_t step = 1; step < hosts.size(); ++step) {
      const Ranks& host = hosts[(home + step) % hosts.size()];
      const int rank = host[place % host.size()];
      if (availability.has(rank, file)) continue;
      const bool is_elsewhere = machines[rank] != machines[writer];
      if (is_elsewhere || receivers[file] == kNone) receivers[file] = rank;
      if (is_elsewhere) break;
    }
  }
  return receivers;
}

/// A job that has overtaken this one may have deleted some.
void require_every_file(const Store& store, const Manifest& manifest,
                        const Availability& availability) {
  for (int file = 0; file < std::ssize(manifest.files); ++file) {
    const int writer = manifest.files[file].stream.rank;
    if (availability.has(writer, file)) continue;
    throw Error(concat(store.path_of(manifest.file_name(file)), ", which rank ", writer,
                       " has just written, is gone"),
                Cause::NotFound);
  }
}

}  // namespace

bool make_second_copies(Session& session, Store& store, const Manifest& manifest,
                        const SaveOptions& options,
                        const std::function<void(const std::vector<int>&)>& before_writing) {
  session.enter("making the second copy");
  const Availability availability =
      Availability::agree(session, store, manifest, Leadership::elect(session, store));
  if (!availability.is_partial()) return false;
  require_every_file(store, manifest, availability);
  const std::vector<int> receivers = session.exchange(options.machine, [&](const auto& machines) {
    return choose_receivers(manifest, machines, availability);
  });

  std::vector<int> mine;
  Fetch request;
  for (int file = 0; file < std::ssize(receivers); ++file) {
    if (receivers[file] != session.rank()) continue;
    mine.push_back(file);
    const std::int64_t size = manifest.files[file].size;
    for (std::int64_t at = 0; at < size; at += limits::kReadBytes) {
      request.reads.push_back({{file, at, std::min(limits::kReadBytes, size - at)}, {}});
    }
  }
  before_writing(mine);
  if (!mine.empty()) store.make_directory(data_directory(manifest.id));
  // What comes from peers comes on this thread, a file at a time and in order.
  std::unique_ptr<FileWriter> writer;
  request.deliver = [&](const Read& read, Bytes bytes) {
    const std::string name = data_file_name(manifest.id, read.range.file);
    const std::int64_t size = manifest.files[read.range.file].size;
    if (read.range.offset == 0) writer = store.create(name, {size, 1 + (options.memory / 2)});
    writer->append(bytes);
    if (read.range.offset + read.range.bytes < size) return;
    writer->close();
    require_kept(store, name, size);
  };
  fetch(session, store, manifest, availability, request, options.memory);
  return true;
}

}  // namespace shardkeep
