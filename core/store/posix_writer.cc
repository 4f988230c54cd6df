// Writes large files without filling the page cache, and so that the final fsync is brief.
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

/// Double buffering for O_DIRECT: one half of the buffer fills while another thread writes the
/// other half to the device.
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

/// Writes a file in stretches of limits::kStretchBytes, each in the mode that the device's trial
/// chooses.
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
      if (choice_.is_direct) {
        queue_->append(part);
      } else {
        file_.write(part);
        if (written_ - writeback_end_ >= limits::kWritebackBytes) pace_writeback();
      }
      if (choice_.is_timed && written_ % limits::kStretchBytes == 0) record_stretch();
    }
  }

  void close() override {
    if (choice_.is_timed) record_stretch();
    if (choice_.is_direct) queue_->drain();
    // Neither call is ever repeated: a second one can succeed although the data is lost.
    if (::fsync(file_.get()) != 0) fail_to("sync", file_.path());
    if (mode_ != IoMode::Plain) file_.drop_cached(0, 0);
    file_.close();
  }

 private:
  /// Chooses the next stretch's mode, and switches to it.
  void start_stretch() {
    IoTrial::Choice choice = trial_->next(mode_, limits::kStretchBytes);
    if (choice_.is_direct && !choice.is_direct) queue_->drain();
    if (!choice_.is_direct && choice.is_direct && !file_.set_direct(true)) choice = {};
    if (choice.is_direct && !queue_)
      queue_ = std::make_unique<DirectQueue>(file_, std::bit_floor<std::uint64_t>(queue_bytes_));
    choice_ = choice;
    writeback_end_ = written_;
    stretch_start_ = std::chrono::steady_clock::now();
  }

  /// Waits until the device has the stretch, and reports its time to the trial.
  void record_stretch() {
    const std::int64_t bytes = ((written_ - 1) % limits::kStretchBytes) + 1;
    if (choice_.is_direct) {
      queue_->drain();
    } else {
      sync_range(written_ - bytes, bytes, SYNC_FILE_RANGE_WRITE | SYNC_FILE_RANGE_WAIT_AFTER);
      file_.drop_cached(0, written_);
    }
    trial_->record(std::exchange(choice_, {}), bytes,
                   std::chrono::steady_clock::now() - stretch_start_);
  }

  /// Starts the writeback of the newest bytes, and waits for that of the oldest. This keeps the
  /// disk busy and the backlog short, so that the final fsync, which nothing can interrupt, is
  /// brief.
  void pace_writeback() {
    sync_range(writeback_end_, written_ - writeback_end_, SYNC_FILE_RANGE_WRITE);
    writeback_end_ = written_;
    const std::int64_t flushed = written_ - limits::kWritebackBacklogBytes;
    if (flushed <= 0) return;
    sync_range(0, flushed, SYNC_FILE_RANGE_WAIT_BEFORE);
    if (mode_ != IoMode::Plain) file_.drop_cached(0, flushed);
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
  IoTrial::Choice choice_;
  std::chrono::steady_clock::time_point stretch_start_;
  std::int64_t written_ = 0;
  std::int64_t writeback_end_ = 0;  // the bytes whose writeback has been started
  std::unique_ptr<DirectQueue> queue_;
};

}  // namespace

std::unique_ptr<FileWriter> make_posix_writer(const std::filesystem::path& path, int flags,
                                              const FilePlan& plan, IoMode mode) {
  return std::make_unique<PosixWriter>(path, flags, plan, mode);
}

}  // namespace shardkeep
