// The store adds two things to the system calls.
//
// Durability: a new name is durable only once its directory has been synced, so each step that
// creates one syncs the directory as well.
//
// Fresh views: NFS and FUSE mounts cache lookups, failed ones too (the negative dentry cache). For
// up to a minute they may deny a file that another host has written, or keep one that it has
// removed. Listing a directory goes to the server, so a listing is what decides whether a name
// exists.
#include "store/directory_store.h"

#include <charconv>
#include <map>
#include <mutex>
#include <unordered_set>
#include <utility>

#include "base/error.h"
#include "base/poll.h"

namespace shardkeep {
namespace {

using Path = FileSystem::Path;
using Existing = FileSystem::Existing;
using Names = std::vector<std::string>;

class DirectoryStore final : public Store {
 public:
  DirectoryStore(Path root, FileSystem& files, Mount mount, Clock& clock)
      : root_(std::move(root)), files_(&files), mount_(std::move(mount)), clock_(&clock) {}

  [[nodiscard]] std::string path_of(const std::string& name) const override {
    if (name.starts_with("../")) return (root_.parent_path() / name.substr(3)).string();
    return (name.empty() ? root_ : root_ / name).string();
  }

  [[nodiscard]] Traits traits() const override {
    Traits traits{.is_memory = mount_.is_memory(),
                  .is_on_network = mount_.is_on_network(),
                  .can_rename = mount_.kind != Mount::Kind::Mountpoint,
                  .can_clone = !is_bucket(),
                  .is_bucket = is_bucket()};
    if (mount_.kind == Mount::Kind::Gcsfuse || mount_.kind == Mount::Kind::OtherFuse) {
      traits.files_per_host = limits::kFuseStreams;
    }
    if (mount_.files_per_host) traits.files_per_host = *mount_.files_per_host;
    if (mount_.kind == Mount::Kind::Gcsfuse) {
      traits.why_invisible =
          "; gcsfuse shows what was written to a gs:// URL only if it is mounted with "
          "--implicit-dirs";
    }
    return traits;
  }

  std::string identity() override {
    // A mount's inode numbers last only as long as its cache.
    const std::string directory =
        is_local() ? files_->identity(root_)
                   : concat(mount_.source, "/", root_.lexically_relative(mount_.point).string());
    return directory.empty() ? "" : concat(machine_identity(), "/", directory);
  }

  std::optional<Names> list(const std::string& directory) override {
    if (!directory.empty()) return list_at(path_of(directory));
    // A mount may have cached the root as missing, which only its parent's listing corrects.
    refresh(root_.parent_path());
    return list_at(root_);
  }

  bool is_link(const std::string& name) override { return files_->is_link(path_of(name)); }

  std::optional<int> mode(const std::string& name) override {
    return is_bucket() ? std::nullopt : files_->mode(path_of(name));
  }

  void set_mode(const std::string& name, int mode) override {
    if (!is_bucket()) files_->set_mode(path_of(name), mode);
  }

  void make_directory(const std::string& directory) override {
    if (directory.empty() && mount_.is_fuse()) {
      Path path = mount_.point;
      for (const Path& name : root_.lexically_relative(mount_.point)) {
        if (name != ".") recreate_if_removed(path /= name);
      }
    }
    make_directories(path_of(directory));
  }

  std::unique_ptr<FileWriter> create(const std::string& name, const FilePlan& plan) override {
    const Path path = root_ / name;
    try {
      return start_file(path, Existing::Refuse, plan);
    } catch (const Error& error) {
      // NFS may have sent the request twice, and so have found the empty file that it had just
      // made. If another host made that file, it is writing the very same bytes.
      if (error.code() != ErrorCode::AlreadyExists || mount_.kind != Mount::Kind::Nfs ||
          open(name)->size() > 0) {
        throw;
      }
    }
    return start_file(path, Existing::Keep, plan);
  }

  std::unique_ptr<FileReader> open(const std::string& name) override {
    if (is_local()) return files_->open(path_of(name));
    return std::make_unique<Reader>(*this, path_of(name));
  }

  void replace(const std::string& name, const std::string& scratch, Bytes contents) override {
    if (mount_.kind != Mount::Kind::Mountpoint && replace_by_rename(name, scratch, contents))
      return;
    // A mount that cannot rename is of a bucket, where a file changes in one step as it is closed.
    const Path path = root_ / name;
    std::unique_ptr<FileWriter> file;
    if (!succeeds([&] { file = start_file(path, Existing::Truncate); })) {
      remove(name);
      file = start_file(path, Existing::Refuse);
    }
    file->append(contents);
    file->close();
    require_kept(*this, name, std::ssize(contents));
  }

  void rename(const std::string& from, const std::string& to) override {
    files_->rename(root_ / from, root_ / to);
    files_->sync((root_ / to).parent_path());
  }

  void clone(const std::string& from, const std::string& to) override {
    files_->link(root_ / from, root_ / to);
    files_->sync(root_ / to);  // for the inode's count of links
    files_->sync((root_ / to).parent_path());
  }

  std::string inode_of(const std::string& name) override {
    return is_bucket() ? "" : files_->identity(path_of(name));
  }

  void remove(const std::string& name) override { unlink(root_ / name, &FileSystem::remove); }

  void remove_directory(const std::string& directory) override {
    unlink(path_of(directory), &FileSystem::remove_directory);
  }

  void sync(const std::string& name) override {
    if (is_bucket()) return;
    try {
      files_->sync(path_of(name));
    } catch (const Error& error) {
      if (error.code() != ErrorCode::FileNotFound && error.code() != ErrorCode::Stale) throw;
    }
  }

  void sync_ancestors() override {
    for (Path path = root_; !is_bucket() && path != mount_.point && path.has_relative_path();) {
      files_->sync(path = path.parent_path());
    }
  }

 private:
  /// Adds to a file's close() the sync of its directory.
  class Writer final : public FileWriter {
   public:
    Writer(DirectoryStore& store, Path path, Existing existing, const FilePlan& plan)
        : store_(&store),
          path_(std::move(path)),
          file_(store.files_->create(path_, existing, plan)) {}

    void append(Bytes data) override { file_->append(data); }

    void close() override {
      try {
        file_->close();
      } catch (const Error& error) {
        if (error.code() != ErrorCode::Stale) throw;
        // gcsfuse lets two hosts create one name, and tells the second only now.
        const ErrorCode code =
            store_->is_listed(path_) ? ErrorCode::AlreadyExists : ErrorCode::FileNotFound;
        fail({.code = code, .path = path_.string()}, error.what());
      }
      store_->files_->sync(path_.parent_path());
    }

   private:
    DirectoryStore* store_;
    Path path_;
    std::unique_ptr<FileWriter> file_;
  };

  /// A file on a mount. It opens the file again when the mount calls its handle stale, and throws
  /// ErrorCode::Stale if the size has then changed.
  class Reader final : public FileReader {
   public:
    Reader(DirectoryStore& store, Path path) : store_(&store), path_(std::move(path)) {
      store_->retry_past_cache(path_,
                               [&] { size_ = (file_ = store_->files_->open(path_))->size(); });
    }

    [[nodiscard]] std::int64_t size() const override { return size_; }

    void read(std::int64_t offset, MutableBytes out) override {
      store_->retry_past_cache(path_, [&] {
        auto file = file_ ? std::move(file_) : store_->files_->open(path_);
        if (file->size() != size_) return;  // which leaves file_ null
        file->read(offset, out);
        file_ = std::move(file);
      });
      if (!file_) fail_for_change(path_.string());
    }

   private:
    DirectoryStore* store_;
    Path path_;
    std::unique_ptr<FileReader> file_;
    std::int64_t size_ = 0;
  };

  [[nodiscard]] bool is_local() const { return mount_.kind == Mount::Kind::Local; }
  /// Whether the mount is of a bucket. Whatever can be seen there is durable, and has no mode.
  [[nodiscard]] bool is_bucket() const {
    return mount_.kind == Mount::Kind::Gcsfuse || mount_.kind == Mount::Kind::Mountpoint;
  }

  std::unique_ptr<FileWriter> start_file(const Path& path, Existing existing,
                                         const FilePlan& plan = {}) {
    return std::make_unique<Writer>(*this, path, existing, plan);
  }

  /// Lists a directory. On a mount it also remembers the names, for was_absent().
  std::optional<Names> list_at(const Path& directory) {
    std::optional<Names> names = files_->list(directory);
    if (!is_local()) {
      const std::scoped_lock lock(mutex_);
      auto& known = listings_[directory];
      known.clear();
      if (names) known.insert(names->begin(), names->end());
    }
    return names;
  }

  /// Lists a directory just to refresh the cache. If it seems to be missing, the directories above
  /// it are refreshed first.
  void refresh(const Path& directory) {
    succeeds([&] {
      if (list_at(directory) || is_local() || !directory.has_relative_path()) return;
      refresh(directory.parent_path());
      list_at(directory);
    });
  }

  /// Whether the last listing of its directory lacked `path`. False if there has been none.
  bool was_absent(const Path& path) {
    const std::scoped_lock lock(mutex_);
    const auto listing = listings_.find(path.parent_path());
    return listing != listings_.end() && !listing->second.contains(path.filename());
  }

  /// Whether a new listing of its directory has `path`. True also if that cannot be listed.
  bool is_listed(const Path& path) {
    return !succeeds([&] { list_at(path.parent_path()); }) || !was_absent(path);
  }

  /// Repeats `access` while it fails for a file that the listing has, until the cache must have
  /// expired. Throws ErrorCode::FileNotFound if the file is not listed, or stays out of reach.
  void retry_past_cache(const Path& path, const std::function<void()>& access) {
    for (Backoff backoff(*clock_);; backoff.pause()) {
      try {
        access();
        return;
      } catch (const Error& error) {
        if (error.code() != ErrorCode::FileNotFound && error.code() != ErrorCode::Stale) throw;
        const bool is_missing =
            error.code() == ErrorCode::FileNotFound && (was_absent(path) || files_->is_link(path));
        if (is_missing || !is_listed(path) || backoff.elapsed() > limits::kMountCacheLife) {
          fail({.code = ErrorCode::FileNotFound, .path = path.string()}, error.what());
        }
      }
    }
  }

  /// As `mkdir -p`, but durable, and safe while other hosts create or remove the same directories.
  void make_directories(const Path& path) {
    for (int attempt = 1;; ++attempt) {
      try {
        files_->make_directory(path);
        break;
      } catch (const Error& error) {
        if (error.code() == ErrorCode::FileNotFound && attempt == 1 && path.has_relative_path()) {
          make_directories(path.parent_path());
          continue;
        }
        if (files_->is_directory(path)) break;
        if (!is_local()) refresh(path.parent_path());  // another host may have just made it
        if (files_->is_directory(path)) break;
        if (error.code() != ErrorCode::AlreadyExists) throw;
        // Another job may have removed it since.
        const bool is_gone = files_->identity(path).empty() && !files_->is_link(path);
        if (!is_gone || attempt == limits::kAttemptsInRace) fail_for_file(path.string());
      }
    }
    files_->sync(path.parent_path());  // whoever made it may not have synced it
  }

  /// Creates anew a directory that another host has removed, but that lives on in this mount's
  /// cache. Files could be written into such a directory, but no other mount would find them.
  void recreate_if_removed(const Path& path) {
    if (is_listed(path) || succeeds([&] { files_->make_directory(path); }) || is_listed(path))
      return;
    succeeds([&] { files_->remove_directory(path); });
    make_directories(path);
  }

  /// Writes the file `scratch`, and renames it to `name`. Returns false if the mount cannot rename.
  bool replace_by_rename(const std::string& name, const std::string& scratch, Bytes contents) {
    const Path path = root_ / name;
    write_file(*this, scratch, contents);
    try {
      files_->rename(root_ / scratch, path);
    } catch (const Error& error) {
      if (is_local()) throw;
      succeeds([&] { remove(scratch); });
      if (error.code() == ErrorCode::UnsupportedByStore) return false;
      // NFS can report a failure for a rename that it has made.
      if (!is_listed(path) ||
          read_file(*this, name, std::ssize(contents) + 1) != text_of(contents)) {
        throw;
      }
    }
    files_->sync(path.parent_path());
    return true;
  }

  /// Removes a file or a directory through `call`. On a mount, a failure does not count if the name
  /// is gone.
  void unlink(const Path& path, void (FileSystem::*call)(const Path&)) {
    try {
      (files_->*call)(path);
    } catch (const Error& error) {
      if (!is_local() && !is_listed(path)) return;  // it lived only in the cache
      if (mount_.kind != Mount::Kind::Mountpoint) throw;
      fail({.code = ErrorCode::StorageFailed, .path = path.string()}, error.what(),
           ". To save to one path twice, mount the bucket with --allow-overwrite ",
           "and --allow-delete");
    }
  }

  Path root_;
  FileSystem* files_;
  Mount mount_;
  Clock* clock_;
  std::mutex mutex_;  // guards listings_
  std::map<Path, std::unordered_set<std::string>> listings_;
};

/// An environment variable, or "" if it is unset.
std::string variable(const char* name) {
  const char* const value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe)
  return value == nullptr ? "" : value;
}

}  // namespace

std::unique_ptr<Store> make_directory_store(const std::string& root) {
  Mount mount = Mount::of(root);
  if (const std::string count = variable("SHARDKEEP_FILES_PER_HOST"); !count.empty()) {
    int files = 0;
    const auto [end, error] = std::from_chars(count.data(), count.data() + count.size(), files);
    if (error != std::errc{} || *end != '\0' || files < 1) {
      fail(ErrorCode::Usage, "SHARDKEEP_FILES_PER_HOST is ", in_quotes(count),
           "; set it to a number from 1 on, or unset it");
    }
    mount.files_per_host = files;
  }
  const IoMode mode = io_mode_on(mount, io_mode_named(variable("SHARDKEEP_IO")));
  return make_directory_store(root, posix_file_system(mode), mount, Clock::system());
}

std::unique_ptr<Store> make_directory_store(const std::string& root, FileSystem& files, Mount mount,
                                            Clock& clock) {
  return std::make_unique<DirectoryStore>(root, files, std::move(mount), clock);
}

}  // namespace shardkeep
