#include "save/second_copy.h"

#include <algorithm>
#include <map>

#include "base/crc32.h"
#include "directory/contents.h"
#include "manifest/file_names.h"
#include "transfer/fetch.h"

namespace shardkeep {
namespace {

/// What each rank tells rank 0.
struct WriterReport {
  std::string machine;
  /// Its files by number, each with the checksum of all its bytes.
  std::vector<std::pair<int, std::uint32_t>> crcs;

  static auto fields(auto& self) { return std::tie(self.machine, self.crcs); }
};

struct CopyOrders {
  /// For each file, a rank that lacks it, or kNone.
  std::vector<int> receivers;
  std::vector<std::uint32_t> crcs;
  /// Whether a copy goes to a host that only looks like another machine, as a container does.
  bool shares_machine = false;

  static auto fields(auto& self) {
    return std::tie(self.receivers, self.crcs, self.shares_machine);
  }
};

/// How far apart two ranks are, from nearest to farthest.
enum class Distance : std::uint8_t { None, SameHost, SameKernel, OtherMachine };

Distance distance_between(const std::string& one, const std::string& other) {
  if (one == other) return Distance::SameHost;
  return physical_machine(one) == physical_machine(other) ? Distance::SameKernel
                                                          : Distance::OtherMachine;
}

/// A host is the ranks that see one directory. Its files go to a host that lacks them, on another
/// physical machine if there is one, and there to the rank in the writer's position.
CopyOrders order_copies(const Manifest& manifest, const std::vector<WriterReport>& reports,
                        const FileLocations& locations) {
  const std::vector<int>& leaders = locations.leaders();
  std::vector<Ranks> hosts;
  std::vector<std::pair<std::size_t, std::size_t>> seats;  // by rank: its host, and its place there
  std::map<std::string_view, std::size_t> hosts_on_machine;
  for (int rank = 0; rank < std::ssize(leaders); ++rank) {
    if (leaders[rank] == rank) {
      hosts.emplace_back();
      ++hosts_on_machine[physical_machine(reports[rank].machine)];
    }
    const std::size_t host = leaders[rank] == rank ? hosts.size() - 1 : seats[leaders[rank]].first;
    seats.emplace_back(host, hosts[host].size());
    hosts[host].push_back(rank);
  }
  CopyOrders orders{std::vector(manifest.files.size(), kNone),
                    std::vector<std::uint32_t>(manifest.files.size())};
  for (int writer = 0; writer < std::ssize(reports); ++writer) {
    const auto [home, place] = seats[writer];
    const std::string& machine = reports[writer].machine;
    // Neighbours on one machine each skip them all, and so choose different hosts.
    const std::size_t first = home + hosts_on_machine[physical_machine(machine)];
    for (const auto& [file, crc] : reports[writer].crcs) {
      orders.crcs.at(file) = crc;
      Distance farthest = Distance::None;
      for (std::size_t i = 0; i < hosts.size() && farthest != Distance::OtherMachine; ++i) {
        const Ranks& host = hosts[(first + i) % hosts.size()];
        const int rank = host[place % host.size()];
        const Distance distance = distance_between(reports[rank].machine, machine);
        if (distance <= farthest || locations.has(rank, file)) continue;
        farthest = distance;
        orders.receivers[file] = rank;
      }
      orders.shares_machine |= farthest == Distance::SameKernel;
    }
  }
  return orders;
}

/// A job that has overtaken this one may have deleted some.
void require_every_file(const Store& store, const Manifest& manifest,
                        const FileLocations& locations) {
  for (int file = 0; file < std::ssize(manifest.files); ++file) {
    const int writer = manifest.files[file].stream.rank;
    if (locations.has(writer, file)) continue;
    throw Error(concat(store.path_of(manifest.file_name(file)), ", which rank ", writer,
                       " has just written, is gone"),
                ErrorCode::FileNotFound);
  }
}

}  // namespace

bool make_second_copies(Session& session, Store& store, const Manifest& manifest,
                        const std::vector<WrittenFile>& written, const SaveOptions& options,
                        const std::function<void(const std::vector<int>&)>& before_writing) {
  session.enter("making the second copy");
  const FileLocations locations =
      FileLocations::agree(session, store, manifest, Leadership::elect(session, store));
  if (!locations.is_partial()) return false;
  require_every_file(store, manifest, locations);
  WriterReport report{options.machine, {}};
  for (const WrittenFile& file : written) report.crcs.emplace_back(file.number, file.crc);
  const CopyOrders orders = session.gather(
      report, [&](const auto& all) { return order_copies(manifest, all, locations); });
  if (orders.shares_machine) {
    session.warn(
        {"both copies lie on one physical machine, as the job's hosts are containers on it"});
  }

  std::vector<int> mine;
  Fetch request;
  for (int file = 0; file < std::ssize(orders.receivers); ++file) {
    if (orders.receivers[file] != session.rank()) continue;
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
  std::uint32_t crc = 0;
  request.deliver = [&](const Read& read, Bytes bytes) {
    const auto [file, offset, length] = read.range;
    const std::string name = data_file_name(manifest.id, file);
    const std::int64_t size = manifest.files[file].size;
    if (offset == 0) writer = store.create(name, {size, 1 + (options.memory / 2)});
    crc = crc32(bytes, offset == 0 ? 0 : crc);
    writer->append(bytes);
    if (offset + length < size) return;
    if (crc != orders.crcs.at(file)) {
      fail("the second copy of ", name, " fails its checksum, so rank ",
           manifest.files[file].stream.rank, "'s disk or the network has damaged it, and nothing ",
           "was committed; check both, and save again");
    }
    writer->close();
    require_kept(store, name, size);
  };
  fetch(session, store, manifest, locations, request, options.memory);
  return true;
}

}  // namespace shardkeep
