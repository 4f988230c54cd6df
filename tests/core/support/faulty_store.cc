// FaultyStore, and the readers and writers that report their operations to it.
#include "faulty_store.h"

#include "base/error.h"

namespace shardkeep::test {

class FaultyStore::Writer final : public FileWriter {
 public:
  Writer(const FaultyStore& store, std::string name, std::unique_ptr<FileWriter> real)
      : store_(&store), name_(std::move(name)), real_(std::move(real)) {}

  void append(Bytes data) override {
    if (store_->faults_.shortens_data && name_.starts_with("data.")) {
      data = data.first(data.size() * 4 / 5);
    }
    store_->perform({.verb = "append", .name = name_, .bytes = std::ssize(data)},
                    [&] { real_->append(data); });
  }
  void close() override {
    store_->perform({.verb = "close", .name = name_}, [&] { real_->close(); });
  }

 private:
  const FaultyStore* store_;
  std::string name_;
  std::unique_ptr<FileWriter> real_;
};

class FaultyStore::Reader final : public FileReader {
 public:
  Reader(const FaultyStore& store, std::string name, std::unique_ptr<FileReader> real)
      : store_(&store), name_(std::move(name)), real_(std::move(real)) {}

  [[nodiscard]] std::int64_t size() const override { return real_->size(); }
  void read(std::int64_t offset, MutableBytes out) override {
    store_->perform({.verb = "read", .name = name_, .bytes = std::ssize(out)},
                    [&] { real_->read(offset, out); });
  }

 private:
  const FaultyStore* store_;
  std::string name_;
  std::unique_ptr<FileReader> real_;
};

void FaultyStore::perform(const Operation& operation, const std::function<void()>& action) const {
  faults_.before(operation);
  action();
  faults_.after(operation);
}

std::string FaultyStore::identity() { return inner().identity().empty() ? "" : concat(this); }

std::optional<std::vector<std::string>> FaultyStore::list(const std::string& directory) {
  std::optional<std::vector<std::string>> names;
  perform({.verb = "list", .name = directory}, [&] { names = inner().list(directory); });
  const std::scoped_lock lock(mutex_);
  return faults_.caches ? listings_.emplace(directory, names).first->second : names;
}

void FaultyStore::make_directory(const std::string& directory) {
  perform({.verb = "make_directory", .name = directory},
          [&] { inner().make_directory(directory); });
}

std::unique_ptr<FileWriter> FaultyStore::create(const std::string& name, const FilePlan& plan) {
  std::unique_ptr<FileWriter> file;
  perform({.verb = "create", .name = name}, [&] { file = inner().create(name, plan); });
  return std::make_unique<Writer>(*this, name, std::move(file));
}

std::unique_ptr<FileReader> FaultyStore::open(const std::string& name) {
  std::unique_ptr<FileReader> file;
  perform({.verb = "open", .name = name}, [&] { file = open_if_present(inner(), name); });
  const std::scoped_lock lock(mutex_);
  if (!file && faults_.caches) misses_.insert(name);
  if (!file || misses_.contains(name)) throw Error(name + " is missing", ErrorCode::FileNotFound);
  return std::make_unique<Reader>(*this, name, std::move(file));
}

void FaultyStore::replace(const std::string& name, const std::string& scratch, Bytes contents) {
  perform({.verb = "replace", .name = name}, [&] { inner().replace(name, scratch, contents); });
}

void FaultyStore::remove(const std::string& name) {
  perform({.verb = "remove", .name = name}, [&] { inner().remove(name); });
}

void FaultyStore::remove_directory(const std::string& directory) {
  perform({.verb = "remove_directory", .name = directory},
          [&] { inner().remove_directory(directory); });
}

}  // namespace shardkeep::test
