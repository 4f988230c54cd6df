// The rules of FaultyMount, applied on top of a real directory.
#include "faulty_mount.h"

#include <gtest/gtest.h>

#include <fstream>

#include "base/error.h"

namespace shardkeep::test {
namespace {

namespace fs = std::filesystem;

[[noreturn]] void refuse(const fs::path& path) {
  fail(ErrorCode::StorageFailed, path.string(), ": Operation not permitted");
}

}  // namespace

Scratch::Scratch() : path_(testing::TempDir() + to_hex(Clock::system().random(), 16)) {
  fs::create_directories(path_);
}

/// Holds the data back until the file is closed.
class FaultyMount::Writer final : public FileWriter {
 public:
  Writer(FaultyMount& mount, Path path) : mount_(&mount), path_(std::move(path)) {}

  void append(Bytes data) override { contents_ += text_of(data); }

  void close() override {
    const std::scoped_lock lock(mount_->mutex_);
    mount_->being_written_.erase(path_);
    const std::string& full_at = mount_->rules_.full_at;
    if (!full_at.empty() && path_.string().ends_with(full_at)) {
      fail(ErrorCode::StorageFailed, "No space left on device");
    }
    fs::create_directories(path_.parent_path());
    std::ofstream(path_) << contents_;
  }

 private:
  FaultyMount* mount_;
  Path path_;
  std::string contents_;
};

/// A handle that has gone stale.
class FaultyMount::StaleReader final : public FileReader {
 public:
  explicit StaleReader(std::int64_t size) : size_(size) {}

  [[nodiscard]] std::int64_t size() const override { return size_; }
  void read(std::int64_t /*offset*/, MutableBytes /*out*/) override {
    throw Error("Stale file handle", ErrorCode::Stale);
  }

 private:
  std::int64_t size_;
};

FaultyMount::FaultyMount(const Path& point, Rules rules)
    : rules_(std::move(rules)),
      store_(make_directory_store(point / "run/ckpt", *this,
                                  {.kind = rules_.kind, .point = point, .source = concat(this)},
                                  clock_)) {}

bool FaultyMount::is_directory(const Path& path) {
  const std::scoped_lock lock(mutex_);
  return local_directories_.contains(path) || real_->is_directory(path);
}

std::optional<std::vector<std::string>> FaultyMount::list(const Path& path) {
  const std::scoped_lock lock(mutex_);
  if (!is_directory(path)) return std::nullopt;
  std::vector<std::string> names = real_->list(path).value_or(std::vector<std::string>{});
  for (const Path& local : local_directories_) {
    if (local.parent_path() == path && !fs::exists(local)) names.push_back(local.filename());
  }
  return names;
}

void FaultyMount::make_directory(const Path& path) {
  const std::scoped_lock lock(mutex_);
  if (!rules_.is_bucket || is_directory(path) || !is_directory(path.parent_path())) {
    if (local_directories_.contains(path)) throw Error("File exists", ErrorCode::AlreadyExists);
    real_->make_directory(path);
  } else {
    local_directories_.insert(path);
  }
}

std::unique_ptr<FileWriter> FaultyMount::create(const Path& path, Existing existing,
                                                const FilePlan& plan) {
  const std::scoped_lock lock(mutex_);
  misses_.erase(path);
  if (!rules_.is_bucket) {
    real_->create(path, existing, plan);
    if (rules_.repeats_requests) real_->create(path, existing, plan);
  } else if (!is_directory(path.parent_path())) {
    throw Error("No such directory", ErrorCode::FileNotFound);
  } else if (fs::exists(path)) {
    if (existing == Existing::Refuse) throw Error("File exists", ErrorCode::AlreadyExists);
    if (existing == Existing::Keep || !rules_.allows_overwrite) refuse(path);
  }
  being_written_.insert(path);
  return std::make_unique<Writer>(*this, path);
}

std::unique_ptr<FileReader> FaultyMount::open(const Path& path) {
  const std::scoped_lock lock(mutex_);
  if (rules_.is_bucket && being_written_.contains(path)) refuse(path);
  if (misses_.contains(path) && clock_.now() < misses_[path]) {
    throw Error("No such file", ErrorCode::FileNotFound);
  }
  if (rules_.caches_misses && !fs::exists(path)) {
    misses_[path] = clock_.now() + std::chrono::minutes(1);
  }
  auto file = real_->open(path);
  if (rules_.loses_handles && ++handles_ % 2 == 0)
    return std::make_unique<StaleReader>(file->size());
  return file;
}

void FaultyMount::rename(const Path& from, const Path& to) {
  const std::scoped_lock lock(mutex_);
  if (rules_.is_bucket) throw Error("Function not implemented", ErrorCode::UnsupportedByStore);
  misses_.erase(to);
  real_->rename(from, to);
  if (rules_.repeats_requests) real_->rename(from, to);
}

void FaultyMount::link(const Path& from, const Path& to) {
  if (rules_.is_bucket) throw Error("Function not implemented", ErrorCode::UnsupportedByStore);
  real_->link(from, to);
}

void FaultyMount::remove(const Path& path) {
  if (!rules_.allows_delete && fs::exists(path)) refuse(path);
  real_->remove(path);
}

void FaultyMount::remove_directory(const Path& path) {
  const std::scoped_lock lock(mutex_);
  real_->remove_directory(path);
  local_directories_.erase(path);
}

}  // namespace shardkeep::test
