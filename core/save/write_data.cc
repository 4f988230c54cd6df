#include "save/write_data.h"

#include <algorithm>
#include <atomic>
#include <memory>

#include "base/workers.h"
#include "manifest/file_names.h"

namespace shardkeep {
namespace {

/// Returns the pieces that go to one lane, in the order in which they are written.
std::vector<PieceId> pieces_in(const WriteTasks& tasks, int lane) {
  std::vector<PieceId> pieces;
  for (const std::vector<PieceWrite>& writes : tasks.writes_by_slice) {
    for (const PieceWrite& write : writes) {
      if (write.lane == lane) pieces.push_back(write.id);
    }
  }
  return pieces;
}

/// Appends to a lane's file those of its pieces that lie in a staged batch.
void write_lane(const WriteTasks& tasks, const Batches::Batch& batch, int lane,
                DataFileWriter& writer, const std::atomic<bool>& cancelled) {
  for (std::size_t slice = batch.begin; slice < batch.end; ++slice) {
    for (const PieceWrite& write : tasks.writes_by_slice[slice]) {
      if (write.lane != lane || cancelled) continue;
      writer.add(write.id, tasks.source_of(slice, write), cancelled);
    }
  }
}

}  // namespace

std::vector<WrittenFile> write_data(Session& session, Store& store, const Manifest& manifest,
                                    WriteTasks& tasks, Stager* stager, std::int64_t store_bytes) {
  const Clock::Duration start = session.clock().now();
  const std::vector<int> files = files_of(manifest, session.rank());
  if (!files.empty()) store.make_directory(data_directory(manifest.id));
  const auto create = [&](int file, int lane) {
    const FilePlan plan{.bytes = data_file_bytes(manifest, pieces_in(tasks, lane)),
                        .memory = std::max<std::int64_t>(store_bytes / std::ssize(files), 1)};
    return std::make_unique<DataFileWriter>(store, manifest, file, plan,
                                            [&session] { session.note_progress(); });
  };

  std::vector<std::unique_ptr<DataFileWriter>> writers(files.size());
  std::vector<WrittenFile> written(files.size());
  Batches batches(tasks.slices, stager, tasks.batch_bytes);
  while (const Batches::Batch* batch = batches.next(session.poll())) {
    // A file is also created and closed on its worker, since both wait for the storage.
    Workers workers(static_cast<int>(files.size()), files.size(), [&](const Workers::Context& on) {
      const std::size_t i = on.task;
      const int lane = manifest.files[files[i]].stream.lane;
      if (!writers[i]) writers[i] = create(files[i], lane);
      write_lane(tasks, *batch, lane, *writers[i], *on.cancelled);
      if (batch->end == tasks.slices.size() && !*on.cancelled) written[i] = writers[i]->finish();
    });
    batches.stage_ahead();
    workers.wait(session.poll());
  }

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
