// A model of the mounts that the tests cannot run: NFS, and Mountpoint for S3.
#pragma once

#include <atomic>
#include <map>
#include <mutex>
#include <set>

#include "base/clock.h"
#include "store/directory_store.h"

namespace shardkeep::test {

/// A clock on which time passes only during a sleep, which returns at once.
class InstantClock final : public Clock {
 public:
  Duration now() override { return Duration(now_); }
  void sleep(Duration duration) override { now_ += duration.count(); }

 private:
  std::atomic<Duration::rep> now_ = 0;
};

/// A temporary directory, which the destructor deletes.
class Scratch {
 public:
  Scratch();
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch() { std::filesystem::remove_all(path_); }

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }

 private:
  std::filesystem::path path_;
};

/// One host's mount of a real directory, under the rules of a file system that the tests lack.
class FaultyMount final : public FileSystem {
 public:
  struct Rules {
    Mount::Kind kind = Mount::Kind::Local;

    /// As Mountpoint for S3: there is no rename, a file appears when it is closed and cannot be
    /// opened before, and a directory is only this host's until it holds a file.
    bool is_bucket = false;
    bool allows_overwrite = true;
    bool allows_delete = true;

    /// As NFS: a failed lookup is remembered for a minute, whatever is listed.
    bool caches_misses = false;
    /// Requests are sent twice, so that creating and renaming report a failure after succeeding.
    bool repeats_requests = false;
    /// Every other handle has gone stale by its first read.
    bool loses_handles = false;
    /// The disk is full, and that shows only when a file whose name ends so is closed.
    std::string full_at = {};

    static Rules mountpoint() { return {.kind = Mount::Kind::Mountpoint, .is_bucket = true}; }
    static Rules nfs() {
      return {.kind = Mount::Kind::Nfs,
              .caches_misses = true,
              .repeats_requests = true,
              .loses_handles = true};
    }
  };

  FaultyMount(const Path& point, Rules rules);

  /// The store of the checkpoint "run/ckpt" on this mount.
  Store& store() { return *store_; }
  Clock& clock() { return clock_; }

  std::string identity(const Path& path) override { return real_->identity(path); }
  bool is_directory(const Path& path) override;
  bool is_link(const Path& path) override { return real_->is_link(path); }
  std::optional<std::vector<std::string>> list(const Path& path) override;
  void make_directory(const Path& path) override;
  void sync(const Path& /*path*/) override {}
  std::unique_ptr<FileWriter> create(const Path& path, Existing existing,
                                     const FilePlan& plan) override;
  std::unique_ptr<FileReader> open(const Path& path) override;
  void rename(const Path& from, const Path& to) override;
  void link(const Path& from, const Path& to) override;
  void remove(const Path& path) override;
  void remove_directory(const Path& path) override;

 private:
  class Writer;
  class StaleReader;

  FileSystem* real_ = &posix_file_system(IoMode::Plain);
  Rules rules_;
  InstantClock clock_;
  std::unique_ptr<Store> store_;
  std::recursive_mutex mutex_;
  std::set<Path> local_directories_;
  std::set<Path> being_written_;
  std::map<Path, Clock::Duration> misses_;
  int handles_ = 0;
};

}  // namespace shardkeep::test
