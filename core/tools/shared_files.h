// Finds the data files that a run's steps share, as hard links to one inode.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "store/store.h"

namespace shardkeep {

/// The hard links among the data files of all steps in one root, finished or not.
class SharedFiles {
 public:
  /// Lists every step's data. It makes no request to storage that has no links.
  explicit SharedFiles(Store& root);
  /// The shared files of the root that this step's directory lies in.
  static SharedFiles around(Store& step);

  /// The directories of the steps that have this file, one entry for each link. Empty unless there
  /// are several. `store` may be any on the same file system.
  [[nodiscard]] std::vector<std::string> steps_with(Store& store, const std::string& name) const;

 private:
  std::map<std::string, std::vector<std::string>> steps_by_inode_;
};

}  // namespace shardkeep
