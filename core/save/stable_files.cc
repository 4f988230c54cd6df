#include "save/stable_files.h"

#include <algorithm>
#include <map>

#include "base/wire.h"
#include "manifest/file_names.h"
#include "save/fingerprinter.h"

namespace shardkeep {
namespace {

/// The DataFile::content of each file that `tasks` write to, by its number. It covers all that
/// decides the file's bytes.
std::map<int, Fingerprint> fingerprint_files(const Session& session, const WriteJob& job,
                                             WriteTasks tasks) {
  const Manifest& manifest = *job.manifest;
  std::map<int, wire::Encoder> summaries;
  for (const auto& [id, bytes] : fingerprint_pieces(manifest, tasks, job.stager, session.poll())) {
    wire::Encoder& summary = summaries[manifest.file_of(id)];
    summary.put(std::pair(id, bytes));
    summary.put(
        std::pair(std::string(manifest.arrays[id.array].dtype->name), manifest.box_of(id).sizes));
    summary.put(std::pair(manifest.is_pickled(id), manifest.block_bytes));
  }
  std::map<int, Fingerprint> contents;
  for (auto& [file, summary] : summaries) {
    contents[file] = Fingerprint::of(bytes_of(summary.take()));
    contents[file].bytes = 0;  // the manifest stores just the hash
  }
  return contents;
}

}  // namespace

std::vector<WrittenFile> store_stable_files(Session& session, const WriteJob& job,
                                            const std::vector<int>& files, FileReuse& reuse) {
  const Manifest& manifest = *job.manifest;
  job.store->make_directory(data_directory(manifest.id));
  const auto contents = fingerprint_files(session, job, job.tasks->for_files(manifest, files));

  std::vector<WrittenFile> stored;
  std::vector<int> to_write = files;
  for (auto& [number, file] : reuse.provide(session, manifest, contents)) {
    std::erase(to_write, number);
    stored.push_back(std::move(file));
  }
  if (to_write.empty()) return stored;

  std::vector<WrittenFile> written = write_data(session, job, to_write);
  // Without a snapshot, another thread may have changed a tensor since its fingerprint was taken.
  const auto afterwards =
      job.has_snapshot ? contents
                       : fingerprint_files(session, job, job.tasks->for_files(manifest, to_write));
  for (WrittenFile& file : written) {
    if (afterwards.at(file.number) == contents.at(file.number)) {
      file.content = contents.at(file.number);
      reuse.remember(manifest, file);
    }
    stored.push_back(std::move(file));
  }
  return stored;
}

}  // namespace shardkeep
