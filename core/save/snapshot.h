// A copy of just what this rank will write, so that training can go on during the save.
#pragma once

#include <cstddef>
#include <set>
#include <vector>

#include "save/write_tasks.h"

namespace shardkeep {

/// Packs a rank's pieces into one block of the stager's memory. A piece gets there in one of three
/// ways: the core copies it from host memory, the stager extracts it from a device, or, where a
/// device hands over only whole arrays, the array is staged first. Nothing here is collective.
class Snapshot {
 public:
  /// Copies the pieces of `tasks`, and replaces `tasks` with ones that read only the copies. With
  /// `overlaps`, the copies of tensors above limits::kSmallBytes are deferred where they can be.
  Snapshot(WriteTasks& tasks, const Manifest& manifest, const State& state, Stager& stager,
           bool overlaps, const Poll& poll);

  /// Makes the deferred copies from host memory. The stager's owner waits for those from a device.
  void finish(const Poll& poll);

  /// Returns the state's arrays that have a deferred copy.
  [[nodiscard]] std::vector<int> deferred_arrays() const {
    return {deferred_arrays_.begin(), deferred_arrays_.end()};
  }

 private:
  /// One piece to copy out of a shard in host memory.
  struct Copy {
    View source;
    Box piece;
    std::byte* target;
  };

  /// Makes the copies on all threads, which share a large one in parts.
  static void copy_all(const std::vector<Copy>& copies, const Poll& poll);

  std::vector<Copy> deferred_copies_;
  std::set<int> deferred_arrays_;
};

}  // namespace shardkeep
