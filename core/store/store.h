// The seam for bytes at rest. It asks only for what disks, mounts and object stores all offer.
//
// directory_store.h implements it on a file system, and object_store.h on a URL. A wrapper derives
// from ForwardingStore. Every implementation must pass tests/core/store/store_contract.h.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "base/bytes.h"
#include "base/error.h"

namespace shardkeep {

/// What a store needs to know of a file before it is written.
struct FilePlan {
  std::int64_t bytes = 0;
  /// What the writer's buffers may take. With 0, a remote store holds the whole file in memory.
  std::int64_t memory = 0;
  /// For remote stores only: when the file is closed, it takes the place of any file of its name.
  bool overwrites = false;
};

/// A new file, written front to back. Dropped without close(), it may keep any part of its data.
/// After ErrorCode::UploadLost nothing has changed under the name: see repeat_lost_upload().
class FileWriter {
 public:
  virtual ~FileWriter() = default;

  /// A size that the file should be padded to, if that is above its planned size.
  [[nodiscard]] virtual std::int64_t best_size() const { return 0; }

  /// Adds bytes to the file. `data` may be reused as soon as this returns.
  virtual void append(Bytes data) = 0;

  /// Makes the file and its name durable. It must not be called again, even after a failure.
  virtual void close() = 0;
};

/// An open file, read in ranges.
class FileReader {
 public:
  /// An offset and a length.
  using Range = std::pair<std::int64_t, std::int64_t>;

  virtual ~FileReader() = default;

  [[nodiscard]] virtual std::int64_t size() const = 0;

  /// Fills `out`, or throws ErrorCode::Damaged if the file ends first. Throws ErrorCode::Stale if
  /// it notices that the name has come to mean another file.
  virtual void read(std::int64_t offset, MutableBytes out) = 0;

  /// As read(), but a reader that has the bytes in a buffer of its own may return those and leave
  /// `scratch` untouched. They are then valid until the reader's next call.
  virtual Bytes read_or_lend(std::int64_t offset, MutableBytes scratch) {
    read(offset, scratch);
    return scratch;
  }

  /// Announces many small reads, so that a remote store can make them all at once.
  // NOLINTNEXTLINE(performance-unnecessary-value-param)
  virtual void expect(std::vector<Range> /*ranges*/) {}
  /// Announces that other processes of this machine read the same bytes.
  virtual void expect_shared_reads() {}
};

/// One checkpoint directory as one rank sees it. Names are relative to it, and "" is the directory
/// itself. A foreign checkpoint may be a file: then "" opens that, and "../name" a file beside it.
///
/// Any thread may call a Store, but only one at a time may use a reader or a writer. A call that
/// waits does so until its thread's PollScope throws. A failure has the file as its path, and is
/// ErrorCode::StorageFailed unless a finer code fits.
class Store {
 public:
  /// The properties of the storage that its callers plan for.
  struct Traits {
    /// Whether requests are slow to start, and had best be few, large and many at once.
    bool is_remote = false;
    /// Whether requests wait for nothing but the processor.
    bool is_memory = false;
    /// Whether it is a mount of what lies on other machines, and so is one thing for all hosts.
    bool is_on_network = false;
    bool can_rename = false;
    /// Whether clone() is worth trying.
    bool can_clone = false;
    /// Whether it is an object store, by URL or through a mount. A file appears there only when it
    /// is closed, and room does not run out.
    bool is_bucket = false;
    /// How many files the ranks of one host should write at a time.
    int files_per_host = limits::kRanks;
    /// The end of a message about a missing file, if the storage may be hiding it.
    std::string why_invisible = {};

    /// Whether a new file has to be written under its own name, where a crash may leave half of it.
    [[nodiscard]] bool writes_in_place() const { return !can_rename && !is_remote; }
  };

  virtual ~Store() = default;

  /// The full path of `name`, for messages.
  [[nodiscard]] virtual std::string path_of(const std::string& name) const = 0;

  [[nodiscard]] virtual Traits traits() const { return {}; }

  /// What the store is waiting for, if that takes long or keeps failing: "trying for 9 s to list
  /// ...". Otherwise empty.
  virtual std::string stall_reason() { return ""; }

  /// Announces the number of ranks that use this storage together.
  virtual void expect_ranks(int /*ranks*/) {}

  /// A text that is equal on two ranks only if they see the same directory through the same caches.
  /// It may be empty while the directory does not exist.
  virtual std::string identity() = 0;

  /// The names in a directory, as fresh as the storage allows. Returns nothing if the directory
  /// does not exist, and may do so if it is empty. Throws ErrorCode::NotADirectory if the root is a
  /// file.
  virtual std::optional<std::vector<std::string>> list(const std::string& directory) = 0;

  /// Whether the name is a symbolic link. Nothing may be deleted through one.
  virtual bool is_link(const std::string& /*name*/) { return false; }

  /// A file's permission bits, where the storage has any.
  virtual std::optional<int> mode(const std::string& /*name*/) { return std::nullopt; }
  virtual void set_mode(const std::string& /*name*/, int /*mode*/) {}

  /// Durably creates a directory and its parents, unless they exist.
  virtual void make_directory(const std::string& directory) = 0;

  /// Starts a new file. Throws ErrorCode::AlreadyExists, here or at close, if a file with other
  /// bytes has the name. An object store cannot tell that for a file that it uploads in parts.
  virtual std::unique_ptr<FileWriter> create(const std::string& name, const FilePlan& plan) = 0;

  /// Opens a file. Throws ErrorCode::FileNotFound if there is none of that name.
  virtual std::unique_ptr<FileReader> open(const std::string& name) = 0;

  /// Durably gives a file new contents in one step. The unused name `scratch` may serve for that.
  virtual void replace(const std::string& name, const std::string& scratch, Bytes contents) = 0;

  /// Durably renames a file, over any that has the new name. Requires Traits::can_rename.
  virtual void rename(const std::string& from, const std::string& to);

  /// Durably gives the contents of the file `from` the new name `to` as well, without moving them
  /// through this machine: by a hard link, or a bucket's server-side copy. It may be refused for
  /// any file, and after a failure `to` may exist all the same.
  virtual void clone(const std::string& from, const std::string& to);

  /// A text that changes whenever the file's contents do, such as an object's ETag. Empty if the
  /// storage has none.
  virtual std::string version_of(const std::string& /*name*/) { return ""; }

  /// A text that is equal for two names only if they are hard links to one file. Empty if there is
  /// no such file, or the storage has no links.
  virtual std::string inode_of(const std::string& /*name*/) { return ""; }

  /// Deletes a file, if it exists.
  virtual void remove(const std::string& name) = 0;

  /// Deletes a directory, if it exists and is empty.
  virtual void remove_directory(const std::string& directory) = 0;

  /// Makes durable what can be seen, whoever did it: a file's bytes, or the names that a directory
  /// has and lacks. Until then a power cut may undo a removal. Does nothing if the name is missing.
  virtual void sync(const std::string& /*name*/) {}

  /// Makes the directories above the root durable, whoever created them.
  virtual void sync_ancestors() {}
};

/// Opens a file, or returns null if there is none of that name.
std::unique_ptr<FileReader> open_if_present(Store& store, const std::string& name);

/// Whether a fresh listing of the root has `name`.
bool is_in_root(Store& store, const std::string& name);

std::string read_range(FileReader& file, std::int64_t offset, std::int64_t bytes);

/// Up to `max_bytes` from the start of a file; nothing if there is no such file.
std::optional<std::string> read_file(Store& store, const std::string& name, std::int64_t max_bytes);

/// Durably creates a small file. Fails as Store::create() and require_kept() do.
void write_file(Store& store, const std::string& name, Bytes contents);

/// Throws ErrorCode::Damaged unless the file has as many bytes as were written to it.
void require_kept(Store& store, const std::string& name, std::int64_t bytes);

/// Runs `request` for 0 to count - 1: `at_once` together on a remote store, and otherwise in turn.
void for_each_request(const Store& store, std::size_t count,
                      const std::function<void(std::size_t)>& request,
                      int at_once = limits::kRemoteRequests);

/// Deletes these files, many at once on a remote store.
void remove_files(Store& store, const std::vector<std::string>& names);

/// Runs `write`, which creates, fills and closes files, and runs it again if it throws
/// ErrorCode::UploadLost. A bucket's client keeps no part once it has been refused, so only the
/// caller can supply those bytes a second time. Gives up after limits::kUploadAttempts.
void repeat_lost_upload(const std::function<void()>& write);

/// Runs one step of an upload. Returns its failure if that is ErrorCode::UploadLost, and throws any
/// other. This is for a caller that must go on with other files before it writes that one again.
std::optional<Error> catch_lost_upload(const std::function<void()>& step);

/// Throws ErrorCode::NotADirectory: `path`, or a part of it, is a file.
[[noreturn]] void fail_for_file(const std::string& path);
/// Throws ErrorCode::Stale: the file was replaced during a read.
[[noreturn]] void fail_for_change(const std::string& path);
/// Throws ErrorCode::Damaged: the file ends before byte `end`.
[[noreturn]] void fail_truncated(const std::string& path, std::int64_t end);

}  // namespace shardkeep
