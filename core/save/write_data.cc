#include "save/write_data.h"

#include <algorithm>
#include <atomic>
#include <map>
#include <memory>
#include <optional>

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

/// Appends to a lane's file those of its pieces, or runs of them, that lie in a staged batch.
void write_lane(const WriteTasks& tasks, const Batches::Batch& batch, int lane,
                DataFileWriter& writer, const std::atomic<bool>& cancelled) {
  for (std::size_t slice = batch.begin; slice < batch.end; ++slice) {
    for (const PieceWrite& write : tasks.writes_by_slice[slice]) {
      if (write.lane != lane || cancelled) continue;
      writer.add(write.id, tasks.source_of(slice, write), cancelled);
    }
  }
}

/// What has become of one file: it is written, unless its upload was lost.
struct FileOutcome {
  WrittenFile written = {};
  std::optional<Error> lost_upload = {};
};

/// Writes these files at the same time. A lost upload does not stop the other files.
std::vector<FileOutcome> try_together(Session& session, const WriteJob& job,
                                      const std::vector<int>& files) {
  Store& store = *job.store;
  const Manifest& manifest = *job.manifest;
  WriteTasks tasks = job.tasks->for_files(manifest, files);
  const auto lane_of = [&](std::size_t i) { return manifest.files[files[i]].stream.lane; };
  std::vector<FilePlan> plans;
  for (std::size_t i = 0; i < files.size(); ++i) {
    plans.push_back({.bytes = data_file_bytes(manifest, pieces_in(tasks, lane_of(i))),
                     .memory = std::max<std::int64_t>(job.store_bytes / job.files_at_once, 1),
                     .overwrites = manifest.is_stable_file(files[i])});  // see FileReuse::provide()
    session.progress().expect(plans.back().bytes);
  }
  const auto create = [&](std::size_t i) {
    return std::make_unique<DataFileWriter>(store, manifest, files[i], plans[i],
                                            [&session](std::int64_t bytes) {
                                              session.note_progress();
                                              session.progress().advance(bytes);
                                            });
  };
  tasks.spread_over_lanes(manifest, static_cast<int>(files.size()));

  std::vector<std::unique_ptr<DataFileWriter>> writers(files.size());
  std::vector<FileOutcome> outcomes(files.size());
  // Each file has a pool of one thread, which also creates and closes it, as both wait for the
  // storage.
  TaskQueue queue(std::vector(files.size(), 1));
  const auto write_batch = [&](const Batches::Batch& batch) {
    for (std::size_t i = 0; i < files.size(); ++i) {
      queue.add(/*pool=*/i, /*count=*/1, [&, batch, i](const TaskQueue::Context& on) {
        FileOutcome& outcome = outcomes[i];
        if (outcome.lost_upload) return;
        outcome.lost_upload = catch_lost_upload([&] {
          if (!writers[i]) writers[i] = create(i);
          write_lane(tasks, batch, lane_of(i), *writers[i], *on.cancelled);
          if (batch.end == tasks.slices.size() && !*on.cancelled) {
            outcome.written = writers[i]->finish();
          }
        });
      });
    }
  };
  Batches(tasks.slices, job.stager, tasks.staging).run(queue, session.poll(), write_batch);
  return outcomes;
}

/// Writes these files at the same time, and then again those whose uploads were lost.
std::vector<WrittenFile> write_together(Session& session, const WriteJob& job,
                                        const std::vector<int>& files) {
  std::map<int, WrittenFile> done;
  repeat_lost_upload([&] {
    std::vector<int> left = files;
    std::erase_if(left, [&](int file) { return done.contains(file); });
    std::vector<FileOutcome> outcomes = try_together(session, job, left);
    std::optional<Error> lost;
    for (std::size_t i = 0; i < left.size(); ++i) {
      if (outcomes[i].lost_upload) {
        lost = outcomes[i].lost_upload;
      } else {
        done.emplace(left[i], std::move(outcomes[i].written));
      }
    }
    if (lost) throw Error(*lost);
  });
  std::vector<WrittenFile> written;
  written.reserve(files.size());
  for (const int file : files) written.push_back(std::move(done.at(file)));
  return written;
}

}  // namespace

std::vector<WrittenFile> write_data(Session& session, const WriteJob& job,
                                    const std::vector<int>& files) {
  const Clock::Duration start = session.clock().now();
  if (!files.empty()) job.store->make_directory(data_directory(job.manifest->id));
  std::vector<WrittenFile> written;
  for (auto first = files.begin(); first != files.end();) {
    const auto end = first + std::min<std::ptrdiff_t>(job.files_at_once, files.end() - first);
    std::ranges::move(write_together(session, job, {first, end}), std::back_inserter(written));
    first = end;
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
  std::vector<std::string> names;
  names.reserve(files.size());
  for (const int file : files) names.push_back(data_file_name(id, file));
  remove_files(store, names);
  store.remove_directory(data_directory(id));
}

}  // namespace shardkeep
