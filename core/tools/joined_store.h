#pragma once

#include <map>
#include <mutex>

#include "tools/context.h"

namespace shardkeep {

/// The hosts' parts of a checkpoint, seen as one directory that cannot be written to.
class JoinedStore final : public Store {
 public:
  /// Throws if, of several parts, one is missing or is a file.
  explicit JoinedStore(Stores parts);

  [[nodiscard]] const Stores& parts() const { return parts_; }

  [[nodiscard]] std::string path_of(const std::string& name) const override;
  [[nodiscard]] Traits traits() const override;
  std::string stall_reason() override;
  std::string identity() override { return parts_.front()->identity(); }
  bool is_link(const std::string& name) override { return parts_.front()->is_link(name); }
  std::optional<std::vector<std::string>> list(const std::string& directory) override;
  /// Of several copies it takes the first. Those of a foreign file must be alike.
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
  [[noreturn]] static void refuse() { fail("several directories cannot be written to as one"); }
  [[nodiscard]] Store* known_home(const std::string& name) const;
  Store* find_home(const std::string& name);

  Stores parts_;
  mutable std::mutex mutex_;
  std::map<std::string, Stores> listed_in_;
  std::map<std::string, Store*> homes_;
};

}  // namespace shardkeep
