// The seam for the system calls of a directory store. Tests and the simulation put models behind
// it.
#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "store/io_mode.h"
#include "store/store.h"

namespace shardkeep {

/// Operations on absolute paths. A failure has the ErrorCode that fits its errno. No method
/// retries, or looks behind a mount's cache.
class FileSystem {
 public:
  using Path = std::filesystem::path;
  /// What create() does about a file of that name.
  enum class Existing : std::uint8_t { Refuse, Keep, Truncate };

  virtual ~FileSystem() = default;

  /// The device and the inode, or empty if there is nothing at `path`.
  virtual std::string identity(const Path& path) = 0;
  virtual bool is_directory(const Path& path) = 0;
  virtual bool is_link(const Path& path) = 0;

  /// The permission bits, or nothing if there is nothing at `path`.
  virtual std::optional<int> mode(const Path& /*path*/) { return std::nullopt; }
  virtual void set_mode(const Path& /*path*/, int /*mode*/) {}

  /// The names in a directory, or nothing if there is no such directory.
  virtual std::optional<std::vector<std::string>> list(const Path& path) = 0;
  virtual void make_directory(const Path& path) = 0;
  /// Calls fsync on a directory or a file. Does nothing where that cannot be done.
  virtual void sync(const Path& path) = 0;

  /// Starts a file. Closing it syncs its data, but not its name.
  virtual std::unique_ptr<FileWriter> create(const Path& path, Existing existing,
                                             const FilePlan& plan) = 0;
  virtual std::unique_ptr<FileReader> open(const Path& path) = 0;
  virtual void rename(const Path& from, const Path& to) = 0;
  /// Makes a hard link.
  virtual void link(const Path& from, const Path& to) = 0;

  /// Deletes a file, if it exists.
  virtual void remove(const Path& path) = 0;
  /// Deletes a directory, if it exists and is empty.
  virtual void remove_directory(const Path& path) = 0;
};

/// The machine's own file system, moving bulk data in the given mode. It lasts as long as the
/// process.
FileSystem& posix_file_system(IoMode mode);

}  // namespace shardkeep
