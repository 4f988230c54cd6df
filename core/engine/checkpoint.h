#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "engine/staging.h"
#include "engine/survey.h"
#include "plan/match.h"
#include "plan/read_plan.h"

namespace shardkeep {

/// Memory to fill from stored arrays.
struct Destinations {
  /// Their shapes are the stored ones, and their dtypes are the stored ones or can be cast to.
  std::vector<LocalArray> arrays;
  /// For each, the stored array.
  std::vector<int> sources;
};

/// A committed checkpoint, opened for reading. It writes nothing to the store.
/// Its methods are collective: all ranks that opened it call them together.
class Checkpoint {
 public:
  /// `found` has a manifest. `store` must outlive this object.
  Checkpoint(Store& store, Survey found);

  [[nodiscard]] const Manifest& manifest() const { return manifest_; }

  /// Pairs `target` with the saved tree, and throws unless that succeeds on all ranks.
  std::vector<ResultNode> match(Session& session, const State& target, const MatchOptions& options,
                                std::vector<std::string>& warnings) const;

  /// Fills the destinations, checking every byte against its checksum. No rank changes any before
  /// all have found their files present and of the right size. A block that fails its checksum
  /// is found only on the way, and leaves the destinations undefined.
  void read(Session& session, Destinations& destinations, Stager* stager, std::int64_t memory,
            std::vector<std::string>& warnings);

 private:
  void fill(Session& session, Destinations& destinations, const std::vector<int>& order,
            Stager* stager, std::int64_t memory);
  void read_indexes(Session& session, const std::vector<Want>& wants, std::int64_t memory);
  [[nodiscard]] bool is_lost(int file) const;
  [[noreturn]] void fail_for_lost_files() const;
  void verify_and_scatter(const Read& read, Bytes bytes) const;

  Store* store_;
  Manifest manifest_;
  Availability availability_;
  FileIndexes indexes_;
};

}  // namespace shardkeep
