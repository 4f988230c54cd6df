// The seam for bytes at rest. It asks only for what disks, mounts and object stores all offer.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/bytes.h"

namespace shardkeep {

/// A new file, written front to back. Dropped without close(), it may keep any part of its data.
class FileWriter {
 public:
  virtual ~FileWriter() = default;

  /// `data` may be reused as soon as this returns.
  virtual void append(Bytes data) = 0;

  /// Makes the file and its name durable. Called at most once, also after a failure.
  virtual void close() = 0;
};

class FileReader {
 public:
  virtual ~FileReader() = default;

  [[nodiscard]] virtual std::int64_t size() const = 0;

  /// Fills `out`, or throws Cause::Damaged if the file ends first.
  virtual void read(std::int64_t offset, MutableBytes out) = 0;
};

/// One checkpoint directory as one rank sees it. Names are relative to it, and "" is the
/// directory itself. Any thread may call it; a reader or writer is used by one thread at a time.
///
/// A foreign checkpoint may be a file. Then "" opens that, and "../name" a file beside it.
class Store {
 public:
  virtual ~Store() = default;

  /// The full path of `name`, for messages.
  [[nodiscard]] virtual std::string path_of(const std::string& name) const = 0;

  /// Equal on two ranks only if they see the same directory through the same caches.
  /// Empty if the directory seems not to exist.
  virtual std::string identity() = 0;

  /// The names in a directory, as fresh as the storage allows; nothing if it does not exist.
  /// Throws Cause::NotADirectory for a file.
  virtual std::optional<std::vector<std::string>> list(const std::string& directory) = 0;

  /// Durably creates a directory and its parents, unless they exist.
  virtual void make_directory(const std::string& directory) = 0;

  /// Throws Cause::AlreadyExists, here or at close, if the name is taken.
  virtual std::unique_ptr<FileWriter> create(const std::string& name) = 0;

  /// Throws Cause::NotFound if there is no such file.
  virtual std::unique_ptr<FileReader> open(const std::string& name) = 0;

  /// Durably gives a file new contents in one step. The unused name `scratch` may serve for that.
  virtual void replace(const std::string& name, const std::string& scratch, Bytes contents) = 0;

  /// Does nothing if there is no such file.
  virtual void remove(const std::string& name) = 0;

  /// Does nothing if the directory is missing or holds anything.
  virtual void remove_directory(const std::string& directory) = 0;
};

/// Null if there is no such file.
std::unique_ptr<FileReader> open_if_present(Store& store, const std::string& name);

std::string read_range(FileReader& file, std::int64_t offset, std::int64_t bytes);

/// Up to `max_bytes` from the start of a file; nothing if there is no such file.
std::optional<std::string> read_file(Store& store, const std::string& name, std::int64_t max_bytes);

void write_file(Store& store, const std::string& name, Bytes contents);

}  // namespace shardkeep
