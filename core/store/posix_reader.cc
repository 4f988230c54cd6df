// Reads large files without filling the page cache, which the training's data needs more.
#include "store/posix_reader.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <deque>
#include <optional>

#include "store/descriptor.h"

namespace shardkeep {
namespace {

class PosixReader final : public FileReader {
 public:
  // O_NONBLOCK: opening a stray FIFO would otherwise wait for ever.
  PosixReader(const std::filesystem::path& path, IoMode mode)
      : file_(path, O_RDONLY | O_NONBLOCK), mode_(mode) {
    struct stat status{};
    if (!file_.valid() || ::fstat(file_.get(), &status) != 0) fail_to("open", path);
    size_ = status.st_size;
    if (size_ < limits::kBulkFileBytes) mode_ = IoMode::Plain;
    if (mode_ == IoMode::Plain) return;
    trial_ = &IoTrial::of_reads(status.st_dev);
    // No read-ahead: several threads ask for just what is wanted, which beats the kernel's guess.
    ::posix_fadvise(file_.get(), 0, 0, POSIX_FADV_RANDOM);
  }
  PosixReader(const PosixReader&) = delete;
  PosixReader& operator=(const PosixReader&) = delete;
  ~PosixReader() override { drop_down_to(0); }

  [[nodiscard]] std::int64_t size() const override { return size_; }

  void expect_shared_reads() override {
    if (mode_ == IoMode::Auto) mode_ = IoMode::Plain;
  }

  void read(std::int64_t offset, MutableBytes out) override {
    read_as_chosen(offset, out, /*may_lend=*/false);
  }

  Bytes read_or_lend(std::int64_t offset, MutableBytes scratch) override {
    return read_as_chosen(offset, scratch, /*may_lend=*/true);
  }

 private:
  /// Reads directly or through the page cache, and returns where the bytes are.
  Bytes read_as_chosen(std::int64_t offset, MutableBytes out, bool may_lend) {
    const std::int64_t bytes = std::ssize(out);
    if (mode_ == IoMode::Plain || bytes < limits::kBlockBytes || is_cached(offset + (bytes / 2))) {
      read_buffered(offset, out);
      return out;
    }
    IoTrial::Choice choice = trial_->next(mode_, bytes);
    if (choice.is_direct && !file_.set_direct(true)) choice = {};
    const auto start = std::chrono::steady_clock::now();
    Bytes result = out;
    if (!choice.is_direct) {
      read_buffered(offset, out);
      brought_in_.emplace_back(offset, bytes);
      cached_bytes_ += bytes;
      drop_down_to(limits::kReadBacklogBytes);
    } else if (may_lend && bytes <= limits::kHugePageBytes - limits::kAlignment) {
      result = read_direct(offset, bytes);
    } else {
      for (std::int64_t done = 0; done < bytes;) {
        const Bytes some = read_direct(offset + done, bytes - done);
        std::memcpy(out.data() + done, some.data(), some.size());
        done += std::ssize(some);
      }
    }
    trial_->record(choice, bytes, std::chrono::steady_clock::now() - start);
    return result;
  }

  /// Whether the page at `offset` is in the page cache. For a file that this user may not write to,
  /// Linux always says yes, and such a file is then read as in the plain mode.
  [[nodiscard]] bool is_cached(std::int64_t offset) const {
    const std::int64_t page = ::sysconf(_SC_PAGESIZE);
    void* view =
        ::mmap(nullptr, page, PROT_NONE, MAP_SHARED, file_.get(), offset - (offset % page));
    if (view == MAP_FAILED) return false;
    unsigned char state = 0;
    ::mincore(view, page, &state);
    ::munmap(view, page);
    return (state & 1U) != 0;
  }

  void read_buffered(std::int64_t offset, MutableBytes out) {
    file_.set_direct(false);
    file_.read(offset, out, std::ssize(out));
  }

  /// Reads with O_DIRECT into a bounce buffer, as tensors are not aligned as a device
  /// needs. Returns the bytes, or as many as fit.
  Bytes read_direct(std::int64_t offset, std::int64_t bytes) {
    const MutableBytes buffer =
        (buffer_ ? *buffer_ : buffer_.emplace(limits::kHugePageBytes)).bytes();
    const std::int64_t lead = offset % limits::kAlignment;
    const std::int64_t length = std::min(bytes, std::ssize(buffer) - lead);
    file_.read(offset - lead, buffer.first(round_up(lead + length, limits::kAlignment)),
               lead + length);
    return buffer.subspan(lead, length);
  }

  /// Drops from the page cache the oldest ranges that this reader has brought in. The newest
  /// `kept_bytes` stay for a while, as other ranks on this host may want them too.
  void drop_down_to(std::int64_t kept_bytes) {
    for (; cached_bytes_ > kept_bytes; brought_in_.pop_front()) {
      const auto [offset, bytes] = brought_in_.front();
      file_.drop_cached(offset, bytes);
      cached_bytes_ -= bytes;
    }
  }

  Descriptor file_;
  IoMode mode_;
  std::int64_t size_ = 0;
  IoTrial* trial_ = nullptr;
  std::optional<DirectBuffer> buffer_;
  std::deque<Range> brought_in_;  // the ranges that this reader has put in the page cache
  std::int64_t cached_bytes_ = 0;
};

}  // namespace

std::unique_ptr<FileReader> make_posix_reader(const std::filesystem::path& path, IoMode mode) {
  return std::make_unique<PosixReader>(path, mode);
}

}  // namespace shardkeep
