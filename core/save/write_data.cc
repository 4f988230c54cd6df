#include "save/write_data.h"

#include "manifest/file_names.h"

namespace shardkeep {
namespace {

std::vector<PieceId> pieces_in(const WriteTasks& write_tasks, int lane) {
  std::vector<PieceId> pieces;
  for (const SliceWrites& duty : write_tasks.writes_by_slice) {
    for (const SliceWrites::Write& write : duty.writes) {
      if (write.lane == lane) pieces.push_back(write.id);
    }
  }
  return pieces;
}

void write_lane(const WriteTasks& write_tasks, DataFileWriter& writer, int lane,
                const Batches::Batch& batch, const std::atomic<bool>& cancelled) {
  for (std::size_t i = batch.begin; i < batch.end; ++i) {
    for (const SliceWrites::Write& write : write_tasks.writes_by_slice[i].writes) {
      if (write.lane != lane || cancelled) continue;
      writer.add(write.id, write_tasks.view(i, write.shard), cancelled);
    }
  }
}

}  // namespace

std::vector<WrittenFile> write_data(Session& session, Store& store, const Manifest& manifest,
                                    WriteTasks& write_tasks, Stager* stager,
                                    std::int64_t store_bytes) {
  const Clock::Duration start = session.clock().now();
  const std::vector<int> files = files_of(manifest, session.rank());
  if (!files.empty()) store.make_directory(data_directory(manifest.id));
  std::vector<std::unique_ptr<DataFileWriter>> writers(files.size());
  std::vector<WrittenFile> written(files.size());
  const auto write = [&](const Batches::Batch& batch, std::size_t i,
                         const std::atomic<bool>& cancelled) {
    const int lane = manifest.files[files[i]].stream.lane;
    if (!writers[i]) {
      const FilePlan plan{data_file_bytes(manifest, pieces_in(write_tasks, lane)),
                          std::max<std::int64_t>(store_bytes / std::ssize(files), 1)};
      writers[i] = std::make_unique<DataFileWriter>(store, manifest, files[i], plan,
                                                    [&session] { session.note_progress(); });
    }
    write_lane(write_tasks, *writers[i], lane, batch, cancelled);
    if (batch.end == write_tasks.writes_by_slice.size() && !cancelled)
      written[i] = writers[i]->finish();
  };
  write_tasks.run(stager, files.size(), write, session.poll());

  std::int64_t bytes = 0;
  for (const WrittenFile& file : written) bytes += file.size;
  session.count(bytes, start);
  return written;
}

std::vector<int> files_of(const Manifest& manifest, int rank) {
  std::vector<int> numbers;
  for (int number = 0; number < std::ssize(manifest.files); ++number) {
    if (manifest.files[number].stream.rank == rank) numbers.push_back(number);
  }
  return numbers;
}

void discard_data(Store& store, const std::string& id, const std::vector<int>& files) {
  for_each_request(store, files.size(),
                   [&](std::size_t i) { store.remove(data_file_name(id, files[i])); });
  store.remove_directory(data_directory(id));
}

}  // namespace shardkeep
