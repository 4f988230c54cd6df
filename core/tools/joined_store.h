// Lets one process read a checkpoint whose files lie in the private directories of several hosts.
#pragma once

#include <map>
#include <mutex>

#include "tools/context.h"

namespace shardkeep {

/// The union of the hosts' directories, as one read-only Store. Whoever changes a checkpoint does
/// so in each of host_dirs().
class JoinedStore final : public Store {
 public:
  /// Of several directories, each must exist and all must belong to one checkpoint, or this throws.
  /// A single path is not checked, and may be a file.
  explicit JoinedStore(Stores host_dirs);

  [[nodiscard]] const Stores& host_dirs() const { return host_dirs_; }

  [[nodiscard]] std::string path_of(const std::string& name) const override;
  [[nodiscard]] Traits traits() const override;
  std::string stall_reason() override;
  std::string identity() override { return host_dirs_.front()->identity(); }
  bool is_link(const std::string& name) override { return host_dirs_.front()->is_link(name); }
  std::optional<std::vector<std::string>> list(const std::string& directory) override;
  /// Of several copies of a native file, opens the one that looks best. Throws if the copies of a
  /// foreign file differ.
  std::unique_ptr<FileReader> open(const std::string& name) override;

  void make_directory(const std::string& /*directory*/) override { refuse(); }
  std::unique_ptr<FileWriter> create(const std::string& /*name*/,
                                     const FilePlan& /*plan*/) override {
    refuse();
  }
  void replace(const std::string& /*name*/, const std::string& /*scratch*/,
               Bytes /*contents*/) override {
    refuse();
  }
  void remove(const std::string& /*name*/) override { refuse(); }
  void remove_directory(const std::string& /*directory*/) override { refuse(); }

 private:
  [[noreturn]] static void refuse() {
    fail(ErrorCode::Other, "several directories cannot be written to as one");
  }
  /// A file's home is the directory whose copy is read. Null until the file has been opened.
  [[nodiscard]] Store* known_home(const std::string& name) const;
  /// Chooses among the copies of a file, and remembers the choice.
  Store* find_home(const std::string& name);

  Stores host_dirs_;
  mutable std::mutex mutex_;
  /// For each name that list() has seen, the directories that have it.
  std::map<std::string, Stores> listed_in_;
  std::map<std::string, Store*> homes_;
};

}  // namespace shardkeep
