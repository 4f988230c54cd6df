#include "save/copy_checkpoint.h"

#include <algorithm>
#include <numeric>

#include "directory/leaders.h"
#include "directory/store_scope.h"
#include "formats/native/manifest_json.h"
#include "formats/whole_files.h"
#include "save/open_directory.h"
#include "save/reclaim.h"
#include "transfer/whole_file.h"

namespace shardkeep {
namespace {

/// Collective. The text of the manifest of save `id`. It travels only if some rank lacks it.
std::string find_manifest_text(Session& session, Store& store, const std::string& id) {
  std::string text = read_manifest_file(store, id).value_or("");
  if (!is_whole_manifest(text)) text.clear();
  const auto [holder, is_everywhere] = session.gather(text.empty() ? 0 : 1, [&](const auto& has) {
    const auto first = std::ranges::find(has, 1);
    if (first == has.end()) {
      const std::string path = store.path_of(manifest_name(id));
      fail({.code = ErrorCode::FileLost, .path = path}, path, " is missing or damaged");
    }
    return std::pair(static_cast<int>(first - has.begin()), std::ranges::count(has, 0) == 0);
  });
  return is_everywhere ? text : session.maximum(session.rank() == holder ? text : "");
}

/// Returns the files among `files` that this rank is to read. A file is read by the rank that wrote
/// it, if the job is laid out as the one that saved it, and otherwise by a rank that has it.
std::vector<int> share_of_rank(const Session& session, const LocatedCheckpoint& source,
                               const std::vector<int>& files, int attempt) {
  std::vector<int> own;
  for (const int file : files) {
    const int writer = source.manifest.files.at(file).stream.rank % session.size();
    int reader = source.locations.source(file, writer, writer, attempt);
    if (reader == kNone) reader = source.locations.source(file, writer, writer);
    if (reader == kNone) {
      const std::string path = source.store->path_of(source.manifest.file_name(file));
      fail({.code = ErrorCode::FileLost, .path = path}, "no host has ", path);
    }
    if (reader == session.rank()) own.push_back(file);
  }
  return own;
}

/// Copies these files from `source` to `target`, where they belong to the manifest `theirs`.
void copy_files(Session& session, const LocatedCheckpoint& source, const std::vector<int>& files,
                Store& target, const Manifest& theirs, std::int64_t memory) {
  if (files.empty()) return;
  const Clock::Duration start = session.clock().now();
  // A file's buffers take at least three parts of an upload.
  const std::int64_t affordable = memory / 2 / (3 * limits::kSmallestPartBytes);
  const auto threads = static_cast<int>(
      std::clamp<std::int64_t>(std::min(affordable, std::ssize(files)), 1,
                               std::min(limits::kFilesPerRank, target.traits().files_per_host)));
  Workers(threads, files.size(), [&](const Workers::Context& context) {
    const int file = files[context.task];
    copy_file(session,
              {.from = source.store,
               .from_name = source.manifest.file_name(file),
               .to = &target,
               .to_name = theirs.file_name(file),
               .expected = {.bytes = theirs.files[file].size, .crc = theirs.files[file].crc},
               .memory = std::max<std::int64_t>(memory / 2 / threads, 1)});
  }).wait(session.poll());
  std::int64_t bytes = 0;
  for (const int file : files) bytes += theirs.files[file].size;
  session.count(bytes, start);
}

void require_file_crcs(const LocatedCheckpoint& checkpoint) {
  if (checkpoint.manifest.has_file_crcs) return;
  const std::string path = checkpoint.store->path_of("");
  fail({.code = ErrorCode::Damaged, .path = path}, path,
       " was not saved to a local tier, so its files cannot be checked as they are copied");
}

}  // namespace

LocatedCheckpoint LocatedCheckpoint::find(Session& session, Store& store, const std::string& id) {
  const StoreScope scope(session, store);
  session.enter("finding the checkpoint");
  const Leadership leadership = Leadership::elect(session, store);
  Manifest manifest = decode_manifest(find_manifest_text(session, store, id));
  FileLocations locations = FileLocations::agree(session, store, manifest, leadership);
  return {.store = &store,
          .manifest = std::move(manifest),
          .locations = std::move(locations),
          .is_leader = leadership.is_leader};
}

std::vector<int> LocatedCheckpoint::lost_files() const {
  std::vector<int> lost;
  for (int file = 0; file < std::ssize(manifest.files); ++file) {
    const int writer = manifest.files[file].stream.rank;  // the search is shortest from there
    if (locations.source(file, writer, /*rank=*/0) == kNone) lost.push_back(file);
  }
  return lost;
}

SaveResult copy_checkpoint(Session& session, const LocatedCheckpoint& source, Store& target,
                           const StepStamp& stamp, const CopyOptions& options) {
  require_file_crcs(source);
  std::vector<int> all(source.manifest.files.size());
  std::iota(all.begin(), all.end(), 0);
  std::vector<int> files = share_of_rank(session, source, all, options.attempt);

  const StoreScope scope(session, target);
  const auto copy = std::make_shared<Manifest>(source.manifest);
  if (copy->label && copy->label->original_id.empty()) copy->label->original_id = copy->id;
  if (copy->label && stamp.label) copy->label->metric = stamp.label->metric;  // it may have changed
  Commit pending{.manifest = {}, .dcp_index = [&] { return build_dcp_index(*copy).pickle; }};
  Store& store =
      open_directory(session, target, {.proposed_id = stamp.proposed_id}, *copy, pending);
  discard_on_failure(session, store, copy->id, files);

  session.enter("copying data");
  if (!files.empty()) store.make_directory(data_directory(copy->id));
  if (stamp.reuse != nullptr) files = stamp.reuse->provide_copies(session, *copy, files);
  copy_files(session, source, files, store, *copy, options.memory);
  if (stamp.reuse != nullptr) {
    for (const int file : files) stamp.reuse->remember_copy(*copy, file, copy->files[file].crc);
  }
  // Rank 0 may commit as soon as all have come to the barrier.
  if (session.rank() != 0) session.allow_commit();
  session.barrier();

  if (session.rank() == 0) pending.manifest.text = encode_manifest(*copy);
  return {.plan = copy, .owns_directory = commit(session, store, pending)};
}

void copy_back_lost_files(Session& session, const LocatedCheckpoint& original,
                          const LocatedCheckpoint& copy, std::int64_t memory) {
  require_file_crcs(original);
  const Manifest& manifest = original.manifest;
  if (copy.manifest.files.size() != manifest.files.size()) {
    fail_damaged(copy.store->path_of(""), " has other files than ", original.store->path_of(""));
  }
  const StoreScope scope(session, *copy.store);
  session.enter("copying lost files back");
  // A host that is new gets the manifest first, so that its files belong to a step.
  finish_commit(session, *original.store, manifest.id, original.is_leader);
  const std::vector<int> files = share_of_rank(session, copy, original.lost_files(), /*attempt=*/0);
  if (!files.empty()) original.store->make_directory(data_directory(manifest.id));
  try {
    copy_files(session, copy, files, *original.store, manifest, memory);
  } catch (const Error&) {
    for (const int file : files)
      succeeds([&] { original.store->remove(manifest.file_name(file)); });
    throw;
  }
  session.barrier();
}

std::vector<std::string> remove_damaged_files(Session& session,
                                              const LocatedCheckpoint& checkpoint) {
  require_file_crcs(checkpoint);
  Store& store = *checkpoint.store;
  const Manifest& manifest = checkpoint.manifest;
  const StoreScope scope(session, store);
  session.enter("looking for the damaged files");
  std::vector<std::string> damaged(checkpoint.is_leader ? manifest.files.size() : 0);
  Workers(usable_threads(), damaged.size(), [&](const Workers::Context& context) {
    const auto number = static_cast<int>(context.task);
    const DataFile& file = manifest.files[number];
    const std::string name = manifest.file_name(number);
    if (!checkpoint.locations.has(session.rank(), number) ||
        is_file_intact(session, store, name, {.bytes = file.size, .crc = file.crc})) {
      return;
    }
    store.remove(name);
    damaged[number] = concat(store.path_of(name), " on rank ", session.rank(), "'s host");
  }).wait(session.poll());
  std::erase(damaged, "");
  return session.unite(damaged);
}

}  // namespace shardkeep
