// MemoryStore, with its readers and writers.
#include "memory_store.h"

#include <algorithm>
#include <utility>

#include "base/error.h"

namespace shardkeep::test {
namespace {

std::string directory_of(const std::string& name) {
  const std::size_t slash = name.rfind('/');
  return slash == std::string::npos ? "" : name.substr(0, slash);
}

}  // namespace

class MemoryStore::Writer final : public FileWriter {
 public:
  Writer(std::mutex& mutex, std::shared_ptr<File> file) : mutex_(&mutex), file_(std::move(file)) {}

  void append(Bytes data) override {
    const std::scoped_lock lock(*mutex_);
    file_->contents += text_of(data);
  }
  void close() override {
    const std::scoped_lock lock(*mutex_);
    file_->is_durable = true;
  }

 private:
  std::mutex* mutex_;
  std::shared_ptr<File> file_;
};

class MemoryStore::Reader final : public FileReader {
 public:
  Reader(std::mutex& mutex, std::shared_ptr<File> file)
      : mutex_(&mutex), file_(std::move(file)), size_(std::ssize(file_->contents)) {}

  [[nodiscard]] std::int64_t size() const override { return size_; }
  void read(std::int64_t offset, MutableBytes out) override {
    const std::scoped_lock lock(*mutex_);
    if (offset + std::ssize(out) > std::ssize(file_->contents)) fail_damaged("it is truncated");
    std::ranges::copy(bytes_of(file_->contents).subspan(offset, out.size()), out.begin());
  }

 private:
  std::mutex* mutex_;
  std::shared_ptr<File> file_;
  std::int64_t size_;
};

std::string MemoryStore::path_of(const std::string& name) const { return "memory/" + name; }

std::string MemoryStore::identity() {
  const std::scoped_lock lock(mutex_);
  return directories_.contains("") ? concat(this) : "";
}

std::optional<std::vector<std::string>> MemoryStore::list(const std::string& directory) {
  const std::scoped_lock lock(mutex_);
  if (!directories_.contains(directory)) return std::nullopt;
  std::vector<std::string> names;
  const auto add = [&](const std::string& name) {
    if (!name.empty() && directory_of(name) == directory) {
      names.push_back(name.substr(name.rfind('/') + 1));
    }
  };
  for (const auto& [name, file] : files_) add(name);
  for (const std::string& name : directories_) add(name);
  return names;
}

void MemoryStore::make_directory(const std::string& directory) {
  const std::scoped_lock lock(mutex_);
  directories_.insert({"", directory});
}

std::unique_ptr<FileWriter> MemoryStore::create(const std::string& name, const FilePlan& /*plan*/) {
  const std::scoped_lock lock(mutex_);
  if (!directories_.contains(directory_of(name)))
    throw Error("no directory", ErrorCode::FileNotFound);
  const auto [entry, is_new] = files_.emplace(name, std::make_shared<File>());
  if (!is_new) throw Error(name + " exists", ErrorCode::AlreadyExists);
  return std::make_unique<Writer>(mutex_, entry->second);
}

std::unique_ptr<FileReader> MemoryStore::open(const std::string& name) {
  const std::scoped_lock lock(mutex_);
  const auto found = files_.find(name);
  if (found == files_.end()) throw Error(name + " is missing", ErrorCode::FileNotFound);
  return std::make_unique<Reader>(mutex_, found->second);
}

void MemoryStore::replace(const std::string& name, const std::string& /*scratch*/, Bytes contents) {
  put(name, std::string(text_of(contents)));
}

void MemoryStore::remove(const std::string& name) {
  const std::scoped_lock lock(mutex_);
  files_.erase(name);
}

void MemoryStore::remove_directory(const std::string& directory) {
  const std::scoped_lock lock(mutex_);
  const auto is_inside = [&](const auto& file) { return directory_of(file.first) == directory; };
  if (std::ranges::none_of(files_, is_inside)) directories_.erase(directory);
}

void MemoryStore::cut_power(Loss loss) {
  const std::scoped_lock lock(mutex_);
  if (loss == Loss::Vanish) {
    std::erase_if(files_, [](const auto& file) { return !file.second->is_durable; });
  }
  for (const auto& [name, file] : files_) {
    if (std::exchange(file->is_durable, true)) continue;
    const std::size_t half = file->contents.size() / 2;
    if (loss == Loss::Truncate) file->contents.resize(half);
    if (loss == Loss::Garble) file->contents.replace(half / 2, half, half, '?');
  }
}

std::vector<std::string> MemoryStore::files(const std::string& prefix) {
  const std::scoped_lock lock(mutex_);
  std::vector<std::string> names;
  for (const auto& [name, file] : files_) {
    if (name.starts_with(prefix)) names.push_back(name);
  }
  return names;
}

std::string MemoryStore::contents(const std::string& name) {
  const std::scoped_lock lock(mutex_);
  return files_.at(name)->contents;
}

void MemoryStore::put(const std::string& name, const std::string& contents) {
  const std::scoped_lock lock(mutex_);
  directories_.insert({"", directory_of(name)});
  files_[name] = std::make_shared<File>(File{.contents = contents, .is_durable = true});
}

}  // namespace shardkeep::test
