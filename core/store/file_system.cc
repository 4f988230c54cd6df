// The FileSystem that makes real system calls.
#include "store/file_system.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstdio>
#include <filesystem>
#include <system_error>
#include <utility>

#include "base/error.h"
#include "base/limits.h"
#include "store/descriptor.h"
#include "store/posix_reader.h"
#include "store/posix_writer.h"

namespace shardkeep {
namespace {

namespace fs = std::filesystem;

class PosixFileSystem final : public FileSystem {
 public:
  explicit PosixFileSystem(IoMode mode) : mode_(mode) {}

  std::string identity(const Path& path) override {
    struct stat status{};
    return ::stat(path.c_str(), &status) == 0 ? concat(status.st_dev, "/", status.st_ino) : "";
  }

  bool is_directory(const Path& path) override {
    std::error_code unknown;
    return fs::is_directory(path, unknown);
  }

  bool is_link(const Path& path) override {
    std::error_code unknown;
    return fs::is_symlink(path, unknown);
  }

  std::optional<int> mode(const Path& path) override {
    struct stat status{};
    if (::stat(path.c_str(), &status) != 0) return std::nullopt;
    return status.st_mode & ACCESSPERMS;
  }

  void set_mode(const Path& path, int mode) override {
    // Some file systems have no modes to set.
    if (::chmod(path.c_str(), mode) != 0 && errno != EPERM && errno != ENOTSUP && errno != ENOSYS) {
      fail_to("set the mode of", path);
    }
  }

  std::optional<std::vector<std::string>> list(const Path& path) override {
    std::error_code error;
    std::vector<std::string> names;
    for (fs::directory_iterator entry(path, error); !error && entry != fs::directory_iterator();
         entry.increment(error)) {
      names.push_back(entry->path().filename().string());
    }
    if (error.value() == ENOENT || error.value() == ESTALE) return std::nullopt;
    if (error) fail_to("list", path, error.value());
    return names;
  }

  void make_directory(const Path& path) override {
    if (::mkdir(path.c_str(), 0777) != 0) fail_to("create the directory", path);
  }

  void sync(const Path& path) override {
    const Descriptor opened(path, O_RDONLY | O_NONBLOCK);
    if (opened.valid() && ::fsync(opened.get()) == 0) return;
    // Some mounts cannot sync a directory, and a parent may be closed to this user.
    if (errno != EINVAL && errno != ENOTSUP && errno != ENOSYS && errno != EACCES) {
      fail_to("sync", path);
    }
  }

  std::unique_ptr<FileWriter> create(const Path& path, Existing existing,
                                     const FilePlan& plan) override {
    const int flags = (existing == Existing::Refuse ? O_EXCL : 0) |
                      (existing == Existing::Truncate ? O_TRUNC : 0);
    return make_posix_writer(path, flags, plan, mode_);
  }

  std::unique_ptr<FileReader> open(const Path& path) override {
    return make_posix_reader(path, mode_);
  }

  void rename(const Path& from, const Path& to) override {
    if (::rename(from.c_str(), to.c_str()) != 0) fail_to("replace", to);
  }

  void link(const Path& from, const Path& to) override {
    // EPERM is how a file system without hard links says so.
    if (::link(from.c_str(), to.c_str()) != 0)
      fail_to("link", to, errno == EPERM ? ENOTSUP : errno);
  }

  void remove(const Path& path) override {
    if (::unlink(path.c_str()) != 0 && errno != ENOENT) fail_to("delete", path);
  }

  void remove_directory(const Path& path) override {
    if (::rmdir(path.c_str()) != 0 && errno != ENOENT && errno != ENOTEMPTY && errno != EEXIST) {
      fail_to("delete", path);
    }
  }

 private:
  IoMode mode_;
};

}  // namespace

FileSystem& posix_file_system(IoMode mode) {
  using enum IoMode;
  static std::array by_mode{PosixFileSystem(Auto), PosixFileSystem(Direct),
                            PosixFileSystem(Buffered), PosixFileSystem(Plain)};
  return by_mode.at(static_cast<std::size_t>(mode));
}

}  // namespace shardkeep
