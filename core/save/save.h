#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "formats/dcp/index_writer.h"
#include "save/commit.h"
#include "save/planning.h"
#include "save/snapshot.h"
#include "save/write_tasks.h"

namespace shardkeep {

struct SaveResult {
  /// As planned: it lacks the sizes and checksums of the files.
  std::shared_ptr<const Manifest> plan;
  /// Whether this rank looks after a directory: rank 0, and one rank of each private one.
  bool owns_directory = false;
};

/// What makes a save a step of a run. Rank 0's applies.
struct StepStamp {
  std::optional<StepLabel> label = {};
  /// The save's id sorts above this one, whatever the clock says.
  std::string after_id = {};
};

/// One save, within a started session, to which its warnings go. All its arguments must outlive
/// it, and `store` the session too, which may use it to take back a failed save.
class Save {
 public:
  /// Collective. Plans the save and compares the replicas, and touches no storage.
  Save(Session& session, Store& store, const State& state, Stager* stager, SaveOptions options);

  /// Optional. After both, neither the state nor the stager's thread is needed any more.
  /// The first returns the state's arrays that are needed until the second.
  std::vector<int> take_snapshot(bool overlaps);
  void finish_snapshot();

  /// Collective. When it returns, the checkpoint is whole and durable.
  SaveResult write_and_commit(const StepStamp& stamp = {});

 private:
  void open_directory(const StepStamp& stamp);
  void write();
  /// If the save fails, its own files go, and these second copies with them.
  void discard_on_failure(std::vector<int> copies);
  const DcpIndex& dcp_index();
  [[nodiscard]] std::int64_t store_bytes() const;

  Session* session_;
  Store* store_;
  const State* state_;
  Stager* stager_;
  SaveOptions options_;
  std::shared_ptr<Manifest> manifest_;
  WriteTasks write_tasks_;
  std::optional<Snapshot> snapshot_;
  Commit commit_;
  // On rank 0, .metadata is built while the data is written.
  DcpIndex dcp_index_;
  std::unique_ptr<Workers> index_builder_;  // last, so that its thread ends before the rest goes
};

}  // namespace shardkeep
