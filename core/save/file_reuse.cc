#include "save/file_reuse.h"

#include <algorithm>
#include <ranges>
#include <set>

#include "base/contains.h"
#include "base/workers.h"
#include "manifest/file_names.h"
#include "transfer/whole_file.h"

namespace shardkeep {

FileReuse::FileReuse(Store& root, std::string directory, KnownFiles& known,
                     const ReuseSources& sources)
    : root_(&root),
      directory_(std::move(directory)),
      known_(&known),
      newest_kept_(sources.newest_kept) {
  std::erase_if(known.files,
                [&](const KnownFile& file) { return !contains(sources.save_ids, file.save_id); });
}

std::vector<KnownFile> FileReuse::candidates(const Fingerprint& content, std::int64_t size) const {
  if (!root_->traits().can_clone || known_->is_cloning_refused) return {};
  std::set<std::string> ruled_out;  // origins
  for (const KnownFile& file : known_->files) {
    // A bucket's copies are objects of their own.
    if (file.save_id == newest_kept_ && !root_->traits().is_bucket) ruled_out.insert(file.origin);
  }
  std::vector<KnownFile> found;
  for (const KnownFile& file : std::views::reverse(known_->files)) {
    // A writer has to report its file's items, which are not known of a file that was copied.
    const bool fits = size == 0 ? !file.written.items.empty() : file.written.size == size;
    if (fits && file.written.content == content && ruled_out.insert(file.origin).second) {
      found.push_back(file);
    }
  }
  return found;
}

std::map<int, WrittenFile> FileReuse::provide(Session& session, const Manifest& manifest,
                                              const std::map<int, Fingerprint>& contents) {
  struct Attempt {
    int number;
    std::vector<KnownFile> sources;
    std::optional<KnownFile> clone = {};
    std::vector<std::string> warnings = {};
  };
  std::vector<Attempt> attempts;
  attempts.reserve(contents.size());
  for (const auto& [number, content] : contents) {
    attempts.push_back(
        {.number = number, .sources = candidates(content, manifest.files[number].size)});
  }

  Workers(limits::kFilesPerRank, attempts.size(), [&](const Workers::Context& context) {
    Attempt& attempt = attempts[context.task];
    const std::string name = directory_ + "/" + data_file_name(manifest.id, attempt.number);
    for (KnownFile& source : attempt.sources) {
      if (!try_to_clone(session, source, name, attempt.warnings)) continue;
      source.written.number = attempt.number;
      attempt.clone = describe(manifest, source.written);
      if (!root_->traits().is_bucket) attempt.clone->origin = source.origin;
      return;
    }
  }).wait(session.poll());

  std::map<int, WrittenFile> provided;
  for (Attempt& attempt : attempts) {
    session.warn(attempt.warnings);
    if (!attempt.clone) continue;
    session.count_reused(attempt.clone->written.size);
    provided[attempt.number] = attempt.clone->written;
    known_->files.push_back(std::move(*attempt.clone));
  }
  return provided;
}

bool FileReuse::try_to_clone(Session& session, const KnownFile& source, const std::string& name,
                             std::vector<std::string>& warnings) {
  try {
    const bool is_sound = source.version.empty()
                              ? is_file_intact(session, *root_, source.name,
                                               {source.written.size, source.written.crc})
                              : root_->version_of(source.name) == source.version;
    if (!is_sound) {
      warnings.push_back(concat(root_->path_of(source.name),
                                " has changed since it was saved, so new steps do not share it; ",
                                "run `shardkeep verify` on the steps that are kept"));
      return false;
    }
    root_->clone(source.name, name);
    require_kept(*root_, name, source.written.size);
    session.note_progress();
    return true;
  } catch (const Error& error) {
    // The earlier step may be gone, or the storage may refuse this link or copy.
    PollScope::poll();
    if (error.code() == ErrorCode::UnsupportedByStore) known_->is_cloning_refused = true;
    // A bucket's object is overwritten instead, as a deletion might land after that write.
    if (!root_->traits().is_remote) root_->remove(name);
    return false;
  }
}

void FileReuse::remember(const Manifest& manifest, const WrittenFile& written) {
  known_->files.push_back(describe(manifest, written));
}

std::vector<int> FileReuse::provide_copies(Session& session, const Manifest& manifest,
                                           std::vector<int> files) {
  std::map<int, Fingerprint> contents;
  for (const int file : files) {
    if (const auto& content = manifest.files[file].content) contents[file] = *content;
  }
  const auto provided = provide(session, manifest, contents);
  std::erase_if(files, [&](int file) { return provided.contains(file); });
  return files;
}

void FileReuse::remember_copy(const Manifest& manifest, int file, std::uint32_t crc) {
  const DataFile& copied = manifest.files[file];
  if (!copied.content) return;
  remember(manifest, {.number = file, .size = copied.size, .crc = crc, .content = copied.content});
}

KnownFile FileReuse::describe(const Manifest& manifest, const WrittenFile& written) const {
  const std::string name = directory_ + "/" + data_file_name(manifest.id, written.number);
  return {.save_id = manifest.id,
          .name = name,
          .origin = name,
          .version = root_->version_of(name),
          .written = written};
}

}  // namespace shardkeep
