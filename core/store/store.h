// The seam for bytes at rest. It asks only for what disks, mounts and object stores all offer.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "base/bytes.h"

namespace shardkeep {

/// What a store needs to know of a file beforehand.
struct FilePlan {
  std::int64_t bytes = 0;
  /// What its buffers may take. With none given, a remote store holds the file whole.
  std::int64_t memory = 0;
  /// Only on a remote store: it takes the place of any file of its name, as it is closed.
  bool overwrites = false;
};

/// A new file, written front to back. Dropped without close(), it may keep any part of its data.
class FileWriter {
 public:
  virtual ~FileWriter() = default;

  /// If this is above the planned size, the file had best be padded to it.
  [[nodiscard]] virtual std::int64_t best_size() const { return 0; }

  /// `data` may be reused as soon as this returns.
  virtual void append(Bytes data) = 0;

  /// Makes the file and its name durable. Called at most once, also after a failure.
  virtual void close() = 0;
};

class FileReader {
 public:
  /// An offset and a length.
  using Range = std::pair<std::int64_t, std::int64_t>;

  virtual ~FileReader() = default;

  [[nodiscard]] virtual std::int64_t size() const = 0;

  /// Fills `out`, or throws ErrorCode::Damaged if the file ends first. It may throw
  /// ErrorCode::Stale if the name has come to mean another file.
  virtual void read(std::int64_t offset, MutableBytes out) = 0;

  /// Announces many small reads, so that a remote store can make them all at once.
  // NOLINTNEXTLINE(performance-unnecessary-value-param)
  virtual void expect(std::vector<Range> /*ranges*/) {}
  /// Announces that other processes of this machine read the same bytes.
  virtual void expect_shared_reads() {}
};

/// One checkpoint directory as one rank sees it. Names are relative to it, and "" is the
/// directory itself. Any thread may call it; a reader or writer is used by one thread at a time.
///
/// A foreign checkpoint may be a file. Then "" opens that, and "../name" a file beside it.
///
/// A call that waits does so until its thread's PollScope throws.
class Store {
 public:
  struct Traits {
    /// Whether requests are slow to start, and had best be few, large and many at once.
    bool is_remote = false;
    /// Whether requests wait for nothing but the processor.
    bool is_memory = false;
    /// Whether it is a mount of what lies on other machines, and so is one thing for all hosts.
    bool is_on_network = false;
    bool can_rename = false;
    /// Whether it is an object store, by URL or through a mount. A file appears there only when it
    /// is closed, and room does not run out.
    bool is_bucket = false;
    /// How many files the ranks of one host should write at a time.
    int files_per_host = limits::kRanks;
    /// To end a message about something missing, if the storage may be hiding it.
    std::string why_invisible = {};

    /// Whether a new file has to be written under its own name, where a crash may leave half of it.
    [[nodiscard]] bool writes_in_place() const { return !can_rename && !is_remote; }
  };

  virtual ~Store() = default;

  /// The full path of `name`, for messages.
  [[nodiscard]] virtual std::string path_of(const std::string& name) const = 0;

  [[nodiscard]] virtual Traits traits() const { return {}; }

  /// What it has been waiting for, if that takes long or keeps failing: "trying to list ...".
  virtual std::string stall_reason() { return ""; }

  /// Equal on two ranks only if they see the same directory through the same caches.
  /// It may be empty while the directory does not exist.
  virtual std::string identity() = 0;

  /// The names in a directory, as fresh as the storage allows; nothing if it does not exist.
  /// An empty one need not. Throws ErrorCode::NotADirectory if the root is a file.
  virtual std::optional<std::vector<std::string>> list(const std::string& directory) = 0;

  /// Whether the name leads elsewhere, where nothing may be deleted through it.
  virtual bool is_link(const std::string& /*name*/) { return false; }

  /// A file's permission bits, where the storage has any.
  virtual std::optional<int> mode(const std::string& /*name*/) { return std::nullopt; }
  virtual void set_mode(const std::string& /*name*/, int /*mode*/) {}

  /// Durably creates a directory and its parents, unless they exist.
  virtual void make_directory(const std::string& directory) = 0;

  /// Throws ErrorCode::AlreadyExists, here or at close, if other bytes have the name. An object
  /// store cannot tell that for a large file.
  virtual std::unique_ptr<FileWriter> create(const std::string& name, const FilePlan& plan) = 0;

  /// Throws ErrorCode::FileNotFound if there is no such file.
  virtual std::unique_ptr<FileReader> open(const std::string& name) = 0;

  /// Durably gives a file new contents in one step. The unused name `scratch` may serve for that.
  virtual void replace(const std::string& name, const std::string& scratch, Bytes contents) = 0;

  /// Durably, and over any file of that name. Only if the traits allow it.
  virtual void rename(const std::string& from, const std::string& to);

  /// Does nothing if there is no such file.
  virtual void remove(const std::string& name) = 0;

  /// Does nothing if the directory is missing or holds anything.
  virtual void remove_directory(const std::string& directory) = 0;

  /// Makes durable what can be seen, whoever did it: a file's bytes, or the names that a directory
  /// has and lacks. Until then a power cut may undo a removal. Does nothing if the name is missing.
  virtual void sync(const std::string& /*name*/) {}

  /// Makes the directories above the root durable, whoever created them.
  virtual void sync_ancestors() {}
};

/// Null if there is no such file.
std::unique_ptr<FileReader> open_if_present(Store& store, const std::string& name);

std::string read_range(FileReader& file, std::int64_t offset, std::int64_t bytes);

/// Up to `max_bytes` from the start of a file; nothing if there is no such file.
std::optional<std::string> read_file(Store& store, const std::string& name, std::int64_t max_bytes);

void write_file(Store& store, const std::string& name, Bytes contents);

/// Throws unless the storage has as many bytes as were written.
void require_kept(Store& store, const std::string& name, std::int64_t bytes);

/// Runs `request` for 0 to count - 1: many at once on a remote store, and otherwise in turn.
void for_each_request(const Store& store, std::size_t count,
                      const std::function<void(std::size_t)>& request);

// Failures that all stores word alike.
[[noreturn]] void fail_for_file(const std::string& path);
[[noreturn]] void fail_for_change(const std::string& path);
[[noreturn]] void fail_truncated(const std::string& path, std::int64_t end);

}  // namespace shardkeep
