#include "tools/shared_files.h"

#include <algorithm>

#include "base/error.h"
#include "base/poll.h"
#include "directory/contents.h"
#include "store/subdirectory.h"
#include "tools/paths.h"

namespace shardkeep {

SharedFiles::SharedFiles(Store& root) {
  if (root.traits().is_bucket) return;
  Listing listing;
  succeeds([&] { listing = list_if_directory(root); });  // a step's parent may be closed to us
  for (const std::string& step : listing.others) {
    if (!is_step_name(step) || root.is_link(step)) continue;
    PollScope::poll();
    Subdirectory directory(root, step);
    for (const std::string& id : list_if_directory(directory).data_ids) {
      Subdirectory data(directory, data_directory(id));
      for (const std::string& name : list_if_directory(data).others) {
        steps_by_inode_[data.inode_of(name)].push_back(step);
      }
    }
  }
  std::erase_if(steps_by_inode_,
                [](const auto& one) { return one.first.empty() || one.second.size() == 1; });
  for (auto& [inode, steps] : steps_by_inode_) std::ranges::sort(steps);
}

SharedFiles SharedFiles::around(Store& step) {
  Subdirectory root(step, "..");
  return SharedFiles(root);
}

std::vector<std::string> SharedFiles::steps_with(Store& store, const std::string& name) const {
  if (steps_by_inode_.empty()) return {};
  const auto found = steps_by_inode_.find(store.inode_of(name));
  return found == steps_by_inode_.end() ? std::vector<std::string>{} : found->second;
}

}  // namespace shardkeep
