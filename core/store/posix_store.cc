#include "store/posix_store.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <filesystem>
#include <fstream>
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
    case ENOTDIR: return "; a checkpoint is a directory, but this path is or runs through a file";
    default: return "";
  }
}

[[noreturn]] void fail_to(const char* action, const fs::path& path, int code = errno) {
  Cause cause = Cause::Other;
  if (code == ENOENT || code == ESTALE) cause = Cause::NotFound;
  if (code == EEXIST) cause = Cause::AlreadyExists;
  if (code == ENOTDIR) cause = Cause::NotADirectory;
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

void sync_directory(const fs::path& path) {
  const Descriptor directory(path, O_RDONLY | O_DIRECTORY);
  if (directory.valid() && ::fsync(directory.get()) == 0) return;
  // Some mounts cannot sync a directory, and a parent may be closed to this user.
  if (errno != EINVAL && errno != ENOTSUP && errno != ENOSYS && errno != EACCES) {
    fail_to("sync", path);
  }
}

void make_directories(const fs::path& path) {
  int code = ::mkdir(path.c_str(), 0777) == 0 ? 0 : errno;
  if (code == ENOENT && path.has_relative_path()) {
    make_directories(path.parent_path());
    code = ::mkdir(path.c_str(), 0777) == 0 ? 0 : errno;
  }
  std::error_code unknown;
  if (code != 0 && !fs::is_directory(path, unknown)) {
    fail_to("create the directory", path, code == EEXIST ? ENOTDIR : code);
  }
  sync_directory(path.parent_path());  // also if it existed: its maker may not have synced
}

std::vector<std::string> list_names(const fs::path& path, std::error_code& error) {
  std::vector<std::string> names;
  for (fs::directory_iterator entry(path, error); !error && entry != fs::directory_iterator();
       entry.increment(error)) {
    names.push_back(entry->path().filename().string());
  }
  return names;
}

/// Tells machines apart, whose device and inode numbers may well be equal.
std::string machine_identity() {
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  std::array<char, 256> host{};
  ::gethostname(host.data(), host.size() - 1);
  return concat(host.data(), "/", boot);
}

class PosixWriter final : public FileWriter {
 public:
  explicit PosixWriter(fs::path path)
      : path_(std::move(path)), file_(path_, O_WRONLY | O_CREAT | O_EXCL) {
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
    sync_directory(path_.parent_path());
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
      if (count == 0) fail_damaged(path_.string(), " is truncated: it ends before byte ", offset);
      out = out.subspan(count);
      offset += count;
    }
  }

 private:
  fs::path path_;
  Descriptor file_;
  std::int64_t size_ = 0;
};

class PosixStore final : public Store {
 public:
  explicit PosixStore(fs::path root) : root_(std::move(root)) {}

  [[nodiscard]] std::string path_of(const std::string& name) const override {
    if (name.starts_with("../")) return (root_.parent_path() / name.substr(3)).string();
    return (name.empty() ? root_ : root_ / name).string();
  }

  std::string identity() override {
    struct stat status{};
    if (::stat(root_.c_str(), &status) != 0) return "";
    return concat(machine_identity(), "/", status.st_dev, "/", status.st_ino);
  }

  std::optional<std::vector<std::string>> list(const std::string& directory) override {
    std::error_code error;
    // A mount may have cached the root as missing, which only its parent's listing corrects.
    if (directory.empty()) list_names(root_.parent_path(), error);
    std::vector<std::string> names = list_names(path_of(directory), error);
    if (error.value() == ENOENT) return std::nullopt;
    if (error) fail_to("list", path_of(directory), error.value());
    return names;
  }

  void make_directory(const std::string& directory) override {
    make_directories(path_of(directory));
  }

  std::unique_ptr<FileWriter> create(const std::string& name) override {
    return std::make_unique<PosixWriter>(root_ / name);
  }

  std::unique_ptr<FileReader> open(const std::string& name) override {
    return std::make_unique<PosixReader>(path_of(name));
  }

  void replace(const std::string& name, const std::string& scratch, Bytes contents) override {
    const fs::path path = root_ / name;
    write_file(*this, scratch, contents);
    if (::rename(path_of(scratch).c_str(), path.c_str()) != 0) fail_to("replace", path);
    sync_directory(path.parent_path());
  }

  void remove(const std::string& name) override {
    const fs::path path = root_ / name;
    if (::unlink(path.c_str()) != 0 && errno != ENOENT) fail_to("delete", path);
  }

  void remove_directory(const std::string& directory) override {
    const fs::path path = path_of(directory);
    if (::rmdir(path.c_str()) != 0 && errno != ENOENT && errno != ENOTEMPTY && errno != EEXIST) {
      fail_to("delete", path);
    }
  }

 private:
  fs::path root_;
};

}  // namespace

std::unique_ptr<Store> make_posix_store(const std::string& root) {
  return std::make_unique<PosixStore>(root);
}

}  // namespace shardkeep
