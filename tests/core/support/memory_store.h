// A Store in memory, on which a test can cut the power.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <string>

#include "store/store.h"

namespace shardkeep::test {

/// A directory in memory that knows which files are durable.
class MemoryStore final : public Store {
 public:
  /// What a power cut does to files that were never closed.
  enum class Loss : std::uint8_t { Vanish, Truncate, Garble, Survive };

  [[nodiscard]] std::string path_of(const std::string& name) const override;
  std::string identity() override;
  std::optional<std::vector<std::string>> list(const std::string& directory) override;
  void make_directory(const std::string& directory) override;
  std::unique_ptr<FileWriter> create(const std::string& name, const FilePlan& plan) override;
  std::unique_ptr<FileReader> open(const std::string& name) override;
  void replace(const std::string& name, const std::string& scratch, Bytes contents) override;
  void remove(const std::string& name) override;
  void remove_directory(const std::string& directory) override;

  /// Applies `loss` to every file that was not closed. Whatever is left is then durable.
  void cut_power(Loss loss);

  /// The names of all files that start with `prefix`.
  std::vector<std::string> files(const std::string& prefix = "");
  std::string contents(const std::string& name);
  /// Creates or overwrites a file, and creates its directory.
  void put(const std::string& name, const std::string& contents);

 private:
  struct File {
    std::string contents;
    bool is_durable = false;
  };
  class Writer;
  class Reader;

  std::mutex mutex_;
  std::set<std::string> directories_;
  std::map<std::string, std::shared_ptr<File>> files_;
};

}  // namespace shardkeep::test
