#include "loading.h"

#include <algorithm>
#include <map>
#include <mutex>

#include "communication/thread_group.h"
#include "formats/native/data_file.h"
#include "formats/native/manifest_json.h"
#include "load/load.h"
#include "load/tensor_target.h"
#include "manifest/file_names.h"
#include "save/plan/sources.h"
#include "support/faulty_store.h"
#include "support/memory_store.h"

namespace shardkeep::scale {
namespace {

/// Returns the files that have data of the state, each with all its pieces.
std::map<int, std::vector<PieceId>> files_needed(const State& state, int rank,
                                                 const Manifest& manifest) {
  std::map<int, std::vector<PieceId>> files;
  const std::vector<int> sources = find_sources(state, manifest, rank).of_stored;
  for (int array = 0; array < std::ssize(sources); ++array) {
    if (sources[array] == kNone) continue;
    for (const PieceId id :
         pieces_within(manifest, array, state.arrays[sources[array]].shards[0].box)) {
      files[manifest.file_of(id)];
    }
  }
  manifest.for_each_piece([&](PieceId id) {
    if (const auto file = files.find(manifest.file_of(id)); file != files.end()) {
      file->second.push_back(id);
    }
  });
  return files;
}

/// Writes the manifest and these `files`, filled with zeros. All other data files are left empty.
void write_checkpoint(test::MemoryStore& store, Manifest& manifest,
                      const std::map<int, std::vector<PieceId>>& files) {
  store.make_directory(data_directory(manifest.id));
  std::vector<std::byte> zeros(limits::kPieceBytes);
  const std::atomic<bool> never = false;
  for (int number = 0; number < std::ssize(manifest.files); ++number) {
    if (!files.contains(number)) {
      store.put(manifest.file_name(number), "");
      continue;
    }
    DataFileWriter writer(store, manifest, number, {}, [](std::int64_t /*bytes*/) {});
    for (const PieceId id : files.at(number)) {
      writer.add(id,
                 View::packed(manifest.box_of(id), *manifest.arrays[id.array].dtype, zeros.data()),
                 never);
    }
    const WrittenFile file = writer.finish();
    manifest.files[number] = {.stream = manifest.files[number].stream,
                              .size = file.size,
                              .index_offset = file.index_offset,
                              .index_crc = file.index_crc};
  }
  store.put(manifest_name(manifest.id), encode_manifest(manifest));
}

/// Starts a load, and stops it at its first read of a data file that is not of that file's index.
double time_to_first_read(Store& real, const State& state, const Manifest& manifest) {
  std::once_flag once;
  std::optional<Clock::Duration> end;
  const auto stop_at_data = [&](const test::Operation& operation) {
    if (operation.verb != "read" || !operation.name.starts_with("data.")) return;
    const DataFile& file =
        manifest.files[std::stoi(operation.name.substr(operation.name.find('/') + 1))];
    if (operation.bytes == file.size - file.index_offset) return;
    std::call_once(once, [&] { end = Clock::system().now(); });
    fail(ErrorCode::Other, "this is the first read of data");
  };
  test::FaultyStore store(real, {.before = stop_at_data});
  const auto alone = make_thread_groups(1);
  Session session(*alone.front(), {.verb = "load", .typed_path = "ckpt", .resolved_path = "ckpt"},
                  {});
  const Clock::Duration start = Clock::system().now();
  try {
    session.run([&] { load_tensors(session, store, state); });
  } catch (const Error&) {
    if (!end) throw;
  }
  if (!end) fail(ErrorCode::Other, "the load read no data");
  return std::chrono::duration<double>(*end - start).count();
}

}  // namespace

void load_tensors(Session& session, Store& store, const State& state) {
  TensorTarget target(state);
  load(session, store, CheckpointChoice{},
       {.match = {.ignores_missing = true,
                  .ignores_unexpected = true,
                  .per_rank = PerRankPolicy::Skip}},
       target);
}

double time_load_plan(const Job& job, int rank, Manifest manifest) {
  const State state = job.state_of(rank);
  test::MemoryStore store;
  write_checkpoint(store, manifest, files_needed(state, rank, manifest));
  std::vector<double> times(5);
  for (double& time : times) time = time_to_first_read(store, state, manifest);
  std::ranges::sort(times);
  return times[times.size() / 2];
}

}  // namespace shardkeep::scale
