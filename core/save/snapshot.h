// A copy of just what this rank will write, so that training can go on during the save.
#pragma once

#include <set>
#include <vector>

#include "save/write_tasks.h"

namespace shardkeep {

class Snapshot {
 public:
  /// Copies into the stager's memory, and replaces `agenda` with one that needs nothing else.
  /// With `overlaps`, arrays above limits::kSmallBytes are left for finish(), if they can be.
  Snapshot(WriteTasks& write_tasks, const Manifest& manifest, const State& state, Stager& stager,
           bool overlaps, const Poll& poll);

  /// Copies the host arrays that were left. Those on a device are the stager's to wait for.
  void finish(const Poll& poll);

  /// The arrays that were left.
  [[nodiscard]] std::vector<int> deferred_arrays() const {
    return {deferred_arrays_.begin(), deferred_arrays_.end()};
  }

 private:
  struct Copy {
    View source;
    Box piece;
    std::byte* target;
  };

  static void run(const std::vector<Copy>& copies, const Poll& poll);

  std::vector<Copy> late_;
  std::set<int> deferred_arrays_;
};

}  // namespace shardkeep
