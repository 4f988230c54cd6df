// The permissions of new files, for those that must not be more open than some other file.
#pragma once

#include <memory>
#include <optional>
#include <string>

#include "store/forwarding_store.h"

namespace shardkeep {

/// The permission bits that a new file gets.
struct FileMode {
  static constexpr int kOpenToAll = 0777;

  /// The bits to start from, or else those that the umask gives.
  std::optional<int> exact = {};
  /// The permissions of the source. Whoever may not read that gets no access to the new file.
  int source = kOpenToAll;

  /// The permissions of the subfolder that the file lies in, if that has to be made.
  std::optional<int> folder = {};

  /// Sets the permissions of the file `name`, where the store has any.
  void apply(Store& store, const std::string& name) const;
};

/// The read bits of those who may search (x) a directory. Nobody else can read a file in it.
int readers_through(Store& store, const std::string& directory);

/// A Store that sets the permissions of every file that is written through it.
class ModeSettingStore final : public ForwardingStore {
 public:
  ModeSettingStore(Store& store, FileMode mode) : ForwardingStore(store), mode_(mode) {}

  std::unique_ptr<FileWriter> create(const std::string& name, const FilePlan& plan) override;
  void replace(const std::string& name, const std::string& scratch, Bytes contents) override;

 private:
  FileMode mode_;
};

}  // namespace shardkeep
