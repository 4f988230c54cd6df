#include "save/second_copy.h"

#include <algorithm>
#include <map>
#include <set>

#include "base/crc32.h"
#include "base/error.h"
#include "directory/leaders.h"
#include "manifest/file_names.h"
#include "store/mount.h"
#include "transfer/fetch.h"

namespace shardkeep {
namespace {

/// What each rank tells rank 0.
struct WriterReport {
  std::string machine;
  /// The numbers of the files that the rank wrote, each with the CRC-32 of all its bytes.
  std::vector<std::pair<int, std::uint32_t>> crcs = {};

  static auto fields(auto& self) { return std::tie(self.machine, self.crcs); }
};

/// What rank 0 tells every rank.
struct CopyAssignment {
  /// For each file, the rank that receives it, or kNone if no rank lacks it.
  std::vector<int> receivers;
  std::vector<std::uint32_t> crcs;
  /// True if some copy goes to a host that only looks like another machine, as a container does.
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

/// Chooses the receiver of each file. A host here is the ranks that see one directory. A file goes
/// to a host that lacks it, on another physical machine if there is one. The receiver has the same
/// position on its host as the writer, which spreads the work over the ranks.
CopyAssignment assign_receivers(const Manifest& manifest, const std::vector<WriterReport>& reports,
                                const FileLocations& locations) {
  const std::vector<int>& leaders = locations.leaders();
  std::vector<Ranks> hosts;
  // For each rank, its host and its place among that host's ranks.
  std::vector<std::pair<std::size_t, std::size_t>> positions;
  std::map<std::string_view, std::size_t> hosts_on_machine;
  for (int rank = 0; rank < std::ssize(leaders); ++rank) {
    if (leaders[rank] == rank) {
      hosts.emplace_back();
      ++hosts_on_machine[physical_machine(reports[rank].machine)];
    }
    const std::size_t host =
        leaders[rank] == rank ? hosts.size() - 1 : positions[leaders[rank]].first;
    positions.emplace_back(host, hosts[host].size());
    hosts[host].push_back(rank);
  }
  CopyAssignment assignment{.receivers = std::vector(manifest.files.size(), kNone),
                            .crcs = std::vector<std::uint32_t>(manifest.files.size())};
  for (int writer = 0; writer < std::ssize(reports); ++writer) {
    const auto [home, place] = positions[writer];
    const std::string& machine = reports[writer].machine;
    // The search skips as many hosts as this machine has. So hosts that are neighbours on one
    // machine each start at a different host of the next.
    const std::size_t first = home + hosts_on_machine[physical_machine(machine)];
    for (const auto& [file, crc] : reports[writer].crcs) {
      assignment.crcs.at(file) = crc;
      Distance farthest = Distance::None;
      for (std::size_t i = 0; i < hosts.size() && farthest != Distance::OtherMachine; ++i) {
        const Ranks& host = hosts[(first + i) % hosts.size()];
        const int rank = host[place % host.size()];
        const Distance distance = distance_between(reports[rank].machine, machine);
        if (distance <= farthest || locations.has(rank, file)) continue;
        farthest = distance;
        assignment.receivers[file] = rank;
      }
      assignment.shares_machine |= farthest == Distance::SameKernel;
    }
  }
  return assignment;
}

/// Throws unless each writer still has its files. Another job's later save may have deleted some.
void require_every_file(const Store& store, const Manifest& manifest,
                        const FileLocations& locations) {
  for (int file = 0; file < std::ssize(manifest.files); ++file) {
    const int writer = manifest.files[file].stream.rank;
    if (locations.has(writer, file)) continue;
    const std::string path = store.path_of(manifest.file_name(file));
    fail({.code = ErrorCode::FileNotFound, .path = path}, path, ", which rank ", writer,
         " has just written, is gone");
  }
}

}  // namespace

std::optional<SecondCopyPlan> plan_second_copies(Session& session, Store& store,
                                                 const Manifest& manifest,
                                                 const std::vector<WrittenFile>& written,
                                                 const std::string& machine) {
  FileLocations locations =
      FileLocations::agree(session, store, manifest, Leadership::elect(session, store));
  if (!locations.is_partial()) return std::nullopt;
  require_every_file(store, manifest, locations);

  WriterReport report{.machine = machine};
  for (const WrittenFile& file : written) report.crcs.emplace_back(file.number, file.crc);
  CopyAssignment assignment = session.gather(
      report, [&](const auto& reports) { return assign_receivers(manifest, reports, locations); });
  if (assignment.shares_machine) {
    session.warn(
        {"both copies lie on one physical machine, as the job's hosts are containers on it"});
  }

  SecondCopyPlan plan{.locations = std::move(locations), .crcs = std::move(assignment.crcs)};
  for (int file = 0; file < std::ssize(assignment.receivers); ++file) {
    if (assignment.receivers[file] == session.rank()) plan.incoming.push_back(file);
  }
  return plan;
}

void transfer_second_copies(Session& session, Store& store, const Manifest& manifest,
                            const SecondCopyPlan& plan, std::int64_t memory, FileReuse* reuse) {
  if (!plan.incoming.empty()) store.make_directory(data_directory(manifest.id));
  const std::vector<int> incoming =
      reuse == nullptr ? plan.incoming : reuse->provide_copies(session, manifest, plan.incoming);
  Fetch request;
  for (const int file : incoming) {
    const std::int64_t size = manifest.files[file].size;
    for (std::int64_t at = 0; at < size; at += limits::kReadBytes) {
      const std::int64_t bytes = std::min(limits::kReadBytes, size - at);
      request.reads.push_back({.range = {.file = file, .offset = at, .bytes = bytes}, .spans = {}});
    }
  }

  // Bytes from peers arrive on one thread, and those of one peer a file at a time and in order.
  std::map<int, std::pair<std::unique_ptr<FileWriter>, std::uint32_t>> open_files;
  std::set<int> senders;
  for (const int file : incoming) senders.insert(manifest.files[file].stream.rank);
  request.deliver = [&](const Read& read, Bytes bytes) {
    const auto [file, offset, length] = read.range;
    const std::string name = data_file_name(manifest.id, file);
    const std::int64_t size = manifest.files[file].size;
    auto& [writer, crc] = open_files[file];
    if (offset == 0) {
      writer =
          store.create(name, {.bytes = size, .memory = 1 + (memory / 2 / std::ssize(senders))});
    }
    crc = crc32(bytes, crc);
    writer->append(bytes);
    if (offset + length < size) return;
    if (crc != plan.crcs.at(file)) {
      // The code is not Damaged, which would say that a checkpoint is: none has been committed.
      fail({.code = ErrorCode::StorageFailed, .path = store.path_of(name)}, "the second copy of ",
           name, " fails its checksum, so rank ", manifest.files[file].stream.rank,
           "'s disk has damaged it, and nothing was committed; check that disk, and save again");
    }
    writer->close();
    open_files.erase(file);
    require_kept(store, name, size);
  };
  fetch(session, store, manifest, plan.locations, request, memory);
  if (reuse == nullptr) return;
  for (const int file : incoming) reuse->remember_copy(manifest, file, plan.crcs.at(file));
}

}  // namespace shardkeep
