#include "store/posix_writer.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <future>
#include <utility>

#include "base/stream_copy.h"
#include "store/descriptor.h"

namespace shardkeep {
namespace {

/// Gathers bytes in one half of a buffer while the other half is on its way to the device.
class DirectQueue {
 public:
  DirectQueue(Descriptor& file, std::int64_t half_bytes)
      : file_(&file),
        buffer_(2 * half_bytes),
        filling_(buffer_.bytes().first(half_bytes)),
        leaving_(buffer_.bytes().last(half_bytes)) {}

  void append(Bytes data) {
    while (!data.empty()) {
      const std::size_t length = std::min(data.size(), filling_.size() - filled_);
      stream_copy(filling_.data() + filled_, data.data(), length);
      data = data.subspan(length);
      filled_ += length;
      if (filled_ < filling_.size()) return;
      wait();
      std::swap(filling_, leaving_);
      filled_ = 0;
      writing_ = std::async(std::launch::async, &Descriptor::write, file_, leaving_);
    }
  }

  /// Writes all that is left. An unaligned end goes through the page cache.
  void drain() {
    wait();
    const Bytes rest = filling_.first(std::exchange(filled_, 0));
    const std::size_t aligned = rest.size() - (rest.size() % limits::kAlignment);
    file_->write(rest.first(aligned));
    file_->set_direct(false);
    file_->write(rest.subspan(aligned));
  }

 private:
  void wait() {
    if (writing_.valid()) writing_.get();
  }

  Descriptor* file_;
  DirectBuffer buffer_;
  MutableBytes filling_;
  MutableBytes leaving_;
  std::size_t filled_ = 0;
  std::future<void> writing_;  // last, so that it ends before the buffer goes
};

/// A file is written in stretches, each in the mode that its device's trial gives.
class PosixWriter final : public FileWriter {
 public:
  PosixWriter(const std::filesystem::path& path, int flags, const FilePlan& plan, IoMode mode)
      : file_(path, O_WRONLY | O_CREAT | flags),
        mode_(plan.bytes < limits::kBulkFileBytes ? IoMode::Plain : mode),
        queue_bytes_(std::min(plan.memory / 2, limits::kDirectWriteBytes)) {
    struct stat status{};
    if (!file_.valid() || ::fstat(file_.get(), &status) != 0) fail_to("create", path);
    trial_ = &IoTrial::of_writes(status.st_dev);
    if (mode_ != IoMode::Plain && queue_bytes_ < limits::kWriteBytes) mode_ = IoMode::Buffered;
  }

  void append(Bytes data) override {
    while (!data.empty()) {
      const std::int64_t done = written_ % limits::kStretchBytes;
      if (done == 0) start_stretch();
      const Bytes part = data.first(std::min(std::ssize(data), limits::kStretchBytes - done));
      data = data.subspan(part.size());
      written_ += std::ssize(part);
      if (turn_.is_direct) {
        queue_->append(part);
      } else {
        file_.write(part);
        if (written_ - started_ >= limits::kWritebackBytes) pace_writeback();
      }
      if (turn_.is_timed && written_ % limits::kStretchBytes == 0) record_stretch();
    }
  }

  void close() override {
    if (turn_.is_timed) record_stretch();
    if (turn_.is_direct) queue_->drain();
    // Neither call is ever repeated: a second one can succeed although the data is lost.
    if (::fsync(file_.get()) != 0) fail_to("sync", file_.path());
    if (mode_ != IoMode::Plain) file_.drop_cached(0, 0);
    file_.close();
  }

 private:
  void start_stretch() {
    IoTrial::Turn turn = trial_->next(mode_, limits::kStretchBytes);
    if (turn_.is_direct && !turn.is_direct) queue_->drain();
    if (!turn_.is_direct && turn.is_direct && !file_.set_direct(true)) turn = {};
    if (turn.is_direct && !queue_)
      queue_ = std::make_unique<DirectQueue>(file_, std::bit_floor<std::uint64_t>(queue_bytes_));
    turn_ = turn;
    started_ = written_;
    stretch_start_ = std::chrono::steady_clock::now();
  }

  void record_stretch() {
    const std::int64_t bytes = ((written_ - 1) % limits::kStretchBytes) + 1;
    if (turn_.is_direct) {
      queue_->drain();
    } else {
      sync_range(written_ - bytes, bytes, SYNC_FILE_RANGE_WRITE | SYNC_FILE_RANGE_WAIT_AFTER);
      file_.drop_cached(0, written_);
    }
    trial_->record(std::exchange(turn_, {}), bytes,
                   std::chrono::steady_clock::now() - stretch_start_);
  }

  // Keeps the disk busy while more is copied, and the backlog short, so that the final fsync,
  // which nothing can interrupt, is brief.
  void pace_writeback() {
    sync_range(started_, written_ - started_, SYNC_FILE_RANGE_WRITE);
    started_ = written_;
    const std::int64_t settled = written_ - limits::kWritebackBacklogBytes;
    if (settled <= 0) return;
    sync_range(0, settled, SYNC_FILE_RANGE_WAIT_BEFORE);
    if (mode_ != IoMode::Plain) file_.drop_cached(0, settled);
  }

  void sync_range(std::int64_t offset, std::int64_t length, unsigned flags) {
    if (::sync_file_range(file_.get(), offset, length, flags) == 0) return;
    // A write error is reported once, so fsync would not see this one. Other codes only say that
    // the file system or sandbox lacks the call.
    if (errno != ENOSYS && errno != EINVAL && errno != ESPIPE && errno != ENOTSUP &&
        errno != EPERM) {
      fail_to("write", file_.path());
    }
  }

  Descriptor file_;
  IoMode mode_;
  std::int64_t queue_bytes_;
  IoTrial* trial_ = nullptr;
  IoTrial::Turn turn_;
  std::chrono::steady_clock::time_point stretch_start_;
  std::int64_t written_ = 0;
  std::int64_t started_ = 0;  // on its way to the disk
  std::unique_ptr<DirectQueue> queue_;
};

}  // namespace

std::unique_ptr<FileWriter> make_posix_writer(const std::filesystem::path& path, int flags,
                                              const FilePlan& plan, IoMode mode) {
  return std::make_unique<PosixWriter>(path, flags, plan, mode);
}

}  // namespace shardkeep
