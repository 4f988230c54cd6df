#include "store/file_system.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <filesystem>
#include <system_error>
#include <utility>

#include "base/error.h"
#include "base/limits.h"

namespace shardkeep {
namespace {

namespace fs = std::filesystem;

const char* way_out(int code) {
  switch (code) {
    case ENOSPC:
    case EDQUOT: return "; free some space (an overwrite needs room for both checkpoints)";
    case EACCES:
    case EPERM:
    case EROFS: return "; check the permissions, or choose another path";
    default: return "";
  }
}

[[noreturn]] void fail_to(const char* action, const fs::path& path, int code = errno) {
  Cause cause = Cause::Other;
  if (code == ENOTDIR) fail_for_file(path.string());
  if (code == ENOENT) cause = Cause::NotFound;
  if (code == ESTALE) cause = Cause::Stale;
  if (code == EEXIST) cause = Cause::AlreadyExists;
  if (code == ENOSYS || code == ENOTSUP || code == EXDEV) cause = Cause::Unsupported;
  throw Error(concat("cannot ", action, " ", path.string(), ": ",
                     std::generic_category().message(code), way_out(code)),
              cause);
}

auto retry_interrupted(auto call) {
  auto result = call();
  while (result < 0 && errno == EINTR) result = call();
  return result;
}

class Descriptor {
 public:
  Descriptor(const fs::path& path, int flags)
      : fd_(retry_interrupted([&] { return ::open(path.c_str(), flags | O_CLOEXEC, 0666); })) {}
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;
  ~Descriptor() {
    if (valid()) ::close(fd_);
  }

  [[nodiscard]] bool valid() const { return fd_ >= 0; }
  [[nodiscard]] int get() const { return fd_; }
  int close() { return ::close(std::exchange(fd_, -1)); }

 private:
  int fd_;
};

class PosixWriter final : public FileWriter {
 public:
  PosixWriter(fs::path path, int flags)
      : path_(std::move(path)), file_(path_, O_WRONLY | O_CREAT | flags) {
    if (!file_.valid()) fail_to("create", path_);
  }

  void append(Bytes data) override {
    while (!data.empty()) {
      const ssize_t count =
          retry_interrupted([&] { return ::write(file_.get(), data.data(), data.size()); });
      if (count <= 0) fail_to("write", path_, count == 0 ? EIO : errno);
      data = data.subspan(count);
      written_ += count;
    }
    if (written_ - started_ >= limits::kWritebackBytes) pace_writeback();
  }

  void close() override {
    // Neither call is ever repeated: a second one can succeed although the data is lost.
    if (::fsync(file_.get()) != 0) fail_to("sync", path_);
    if (file_.close() != 0) fail_to("close", path_);
  }

 private:
  // Keeps the disk busy while more is copied, and the backlog short, so that the final fsync,
  // which nothing can interrupt, is brief.
  void pace_writeback() {
    const std::int64_t settled = written_ - (limits::kWritebackBacklog * limits::kWritebackBytes);
    sync_range(started_, written_ - started_, SYNC_FILE_RANGE_WRITE);
    if (settled > 0) sync_range(0, settled, SYNC_FILE_RANGE_WAIT_BEFORE);
    started_ = written_;
  }

  void sync_range(std::int64_t offset, std::int64_t length, unsigned flags) {
    if (::sync_file_range(file_.get(), offset, length, flags) == 0) return;
    // A write error is reported once, so fsync would not see this one. Other codes only say that
    // the file system or sandbox lacks the call.
    if (errno != ENOSYS && errno != EINVAL && errno != ESPIPE && errno != ENOTSUP &&
        errno != EPERM) {
      fail_to("write", path_);
    }
  }

  fs::path path_;
  Descriptor file_;
  std::int64_t written_ = 0;
  std::int64_t started_ = 0;
};

class PosixReader final : public FileReader {
 public:
  // O_NONBLOCK: opening a stray FIFO would otherwise wait for ever.
  explicit PosixReader(fs::path path)
      : path_(std::move(path)), file_(path_, O_RDONLY | O_NONBLOCK) {
    struct stat status{};
    if (!file_.valid() || ::fstat(file_.get(), &status) != 0) fail_to("open", path_);
    size_ = status.st_size;
  }

  [[nodiscard]] std::int64_t size() const override { return size_; }

  void read(std::int64_t offset, MutableBytes out) override {
    while (!out.empty()) {
      const ssize_t count =
          retry_interrupted([&] { return ::pread(file_.get(), out.data(), out.size(), offset); });
      if (count < 0) fail_to("read", path_);
      if (count == 0) fail_truncated(path_.string(), offset);
      out = out.subspan(count);
      offset += count;
    }
  }

 private:
  fs::path path_;
  Descriptor file_;
  std::int64_t size_ = 0;
};

class PosixFileSystem final : public FileSystem {
 public:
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

  void sync_directory(const Path& path) override {
    const Descriptor directory(path, O_RDONLY | O_DIRECTORY);
    if (directory.valid() && ::fsync(directory.get()) == 0) return;
    // Some mounts cannot sync a directory, and a parent may be closed to this user.
    if (errno != EINVAL && errno != ENOTSUP && errno != ENOSYS && errno != EACCES) {
      fail_to("sync", path);
    }
  }

  std::unique_ptr<FileWriter> create(const Path& path, Existing existing) override {
    return std::make_unique<PosixWriter>(path, (existing == Existing::Refuse ? O_EXCL : 0) |
                                                   (existing == Existing::Truncate ? O_TRUNC : 0));
  }

  std::unique_ptr<FileReader> open(const Path& path) override {
    return std::make_unique<PosixReader>(path);
  }

  void rename(const Path& from, const Path& to) override {
    if (::rename(from.c_str(), to.c_str()) != 0) fail_to("replace", to);
  }

  void remove(const Path& path) override {
    if (::unlink(path.c_str()) != 0 && errno != ENOENT) fail_to("delete", path);
  }

  void remove_directory(const Path& path) override {
    if (::rmdir(path.c_str()) != 0 && errno != ENOENT && errno != ENOTEMPTY && errno != EEXIST) {
      fail_to("delete", path);
    }
  }
};

}  // namespace

FileSystem& posix_file_system() {
  static PosixFileSystem files;
  return files;
}

}  // namespace shardkeep
