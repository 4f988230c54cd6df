// Gives a step a stable file that an earlier step has already, by a hard link or a server-side
// copy, so that its bytes are not written again.
//
// Files are taken to be equal only if the fingerprints of all their pieces are. Each step stays a
// whole directory, which refers to no other. Two rules keep damage from spreading:
//
// - The earlier file must be proved sound first. On a file system all of it is read and checked. In
//   a bucket, which guards its bytes itself, it must still be the object that was uploaded.
// - Hard links share one inode, and its fate. So a step never shares a file with the newest other
//   step that will be kept, and a run's steps alternate between two inodes.
#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "communication/session.h"
#include "formats/native/data_file.h"
#include "store/store.h"

namespace shardkeep {

/// A stable file that this rank has put into some step.
struct KnownFile {
  /// The id of the save that it belongs to, and its name within the run's root.
  std::string save_id;
  std::string name;
  /// The name under which its bytes were first written. Files with the same one may be one inode.
  std::string origin;
  /// Store::version_of() when it was stored.
  std::string version;
  WrittenFile written;
};

/// What one rank remembers of one root from save to save. It is kept in memory alone, so the first
/// saves after a restart write all their files.
struct KnownFiles {
  /// The oldest first.
  std::vector<KnownFile> files;
  /// True once the storage has turned out to have neither links nor copies.
  std::atomic<bool> is_cloning_refused = false;
};

/// The saves of a run that matter to a new step's reuse, by their ids.
struct ReuseSources {
  /// The saves whose files the new step may take.
  std::vector<std::string> save_ids = {};
  /// The newest save that will still be kept after the new step. Empty if none will.
  std::string newest_kept = {};

  static auto fields(auto& self) { return std::tie(self.save_ids, self.newest_kept); }
};

/// One rank's reuse of files for one step. Nothing here is collective.
class FileReuse {
 public:
  /// `directory` is the step's name in `root`. Forgets the `known` files that are not among the
  /// `sources`. `root` and `known` must outlive this object.
  FileReuse(Store& root, std::string directory, KnownFiles& known, const ReuseSources& sources);

  /// Tries to provide these files of the save with this manifest, whose data directory must exist.
  /// `contents` has each one's DataFile::content, by its number. Returns the files that are now
  /// there, durably. The caller has to write the others, with FilePlan::overwrites.
  std::map<int, WrittenFile> provide(Session& session, const Manifest& manifest,
                                     const std::map<int, Fingerprint>& contents);

  /// Remembers a stable file that the caller has written, so that later steps can take it.
  void remember(const Manifest& manifest, const WrittenFile& written);

  // provide() and remember() for a caller that copies finished files, whose manifest has their
  // fingerprints. Both ignore files that are not stable.

  /// Returns those of the files that the caller has to copy.
  std::vector<int> provide_copies(Session& session, const Manifest& manifest,
                                  std::vector<int> files);
  void remember_copy(const Manifest& manifest, int file, std::uint32_t crc);

 private:
  /// The files with this content that the step may take, the newest first. `size` is that which
  /// the manifest has, or 0 if the file has yet to be written.
  [[nodiscard]] std::vector<KnownFile> candidates(const Fingerprint& content,
                                                  std::int64_t size) const;
  /// Returns whether it has given `source` the further name `name`. Adds to `warnings` if the
  /// source turns out to be damaged.
  bool try_to_clone(Session& session, const KnownFile& source, const std::string& name,
                    std::vector<std::string>& warnings);
  [[nodiscard]] KnownFile describe(const Manifest& manifest, const WrittenFile& written) const;

  Store* root_;
  std::string directory_;
  KnownFiles* known_;
  std::string newest_kept_;
};

}  // namespace shardkeep
