// The system calls that a DirectoryStore makes. Paths are absolute.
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

/// Failures have the ErrorCode that fits their errno. Nothing here retries or looks behind a cache.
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

  /// Nothing if there is no such directory.
  virtual std::optional<std::vector<std::string>> list(const Path& path) = 0;
  virtual void make_directory(const Path& path) = 0;
  /// A directory or a file. Does nothing where that cannot be done.
  virtual void sync(const Path& path) = 0;

  /// Closing the file syncs its data, but not its name.
  virtual std::unique_ptr<FileWriter> create(const Path& path, Existing existing,
                                             const FilePlan& plan) = 0;
  virtual std::unique_ptr<FileReader> open(const Path& path) = 0;
  virtual void rename(const Path& from, const Path& to) = 0;

  /// These do nothing if the name is missing, or the directory holds anything.
  virtual void remove(const Path& path) = 0;
  virtual void remove_directory(const Path& path) = 0;
};

FileSystem& posix_file_system(IoMode mode);

}  // namespace shardkeep
