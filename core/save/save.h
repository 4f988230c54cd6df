// The entry point of a save, for Python, the C++ library, the manager and the simulation alike.
//
// The steps of a save:
//
//   Save()              1. Describe: each rank lists the boxes that it holds.  plan/description.h
//                       2. Plan: rank 0 decides who writes what.               planning.h
//                       3. Compare replicas, and plan again if any differ.     replicas.h
//   take_snapshot()     4. In a background save, copy what this rank writes.   snapshot.h
//   write_and_commit()  5. Open the directory: choose the save id, make room.  open_directory.h
//                       6. Write the data files,                               write_data.h
//                          but for those that an earlier step has.             stable_files.h
//                       7. Verify that each piece was written exactly once.    verify_writes.h
//                       8. If asked, copy each file to a second host.          second_copy.h
//                       9. Commit, and delete the checkpoint before.           commit.h
//
// Nothing is read from the storage or written to it before step 5.
//
// The forms that a tensor takes on the way:
//
//   LocalArray          The shards that this rank holds, with their addresses. A Node of the State
//                       gives the tensor its name.
//   TreeSection::Entry  Its dtype, shape and boxes, without addresses, on the way to rank 0.
//   GatheredState       Those entries from all ranks, on rank 0.
//   Array and Layout    In the Manifest, which is the plan and goes back to all ranks: the tensor's
//                       pieces, and for each piece its holder set, its writer and its file.
//   PieceWrite          One piece that this rank writes. WriteTasks lists it with the StagedSlice
//                       that has its bytes in host memory.
//   Item                Where that piece has come to lie in a data file.
//   FileReceipt         A summary of all items of one file, for rank 0 to verify.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "formats/dcp/index_writer.h"
#include "formats/native/data_file.h"
#include "save/change_tracker.h"
#include "save/commit.h"
#include "save/file_reuse.h"
#include "save/fingerprinter.h"
#include "save/planning.h"
#include "save/snapshot.h"
#include "save/write_tasks.h"

namespace shardkeep {

/// What a committed save returns.
struct SaveResult {
  /// The manifest as it was planned, with its save id. The sizes and checksums of files are unset.
  std::shared_ptr<const Manifest> plan = {};
  /// True if this rank wrote a manifest: rank 0, and the leader of each private directory.
  bool owns_directory = false;
};

/// What a manager adds to a save to make it a step of a run.
struct StepStamp {
  /// Only rank 0's is stored.
  std::optional<StepLabel> label = {};
  /// See OpenOptions.
  std::string proposed_id = {};
  /// See Manifest::has_file_crcs.
  bool records_file_crcs = false;
  /// If set, it provides the stable files that earlier steps have.
  FileReuse* reuse = nullptr;
  /// If set, which it is on all ranks or on none, it is shown what this save has stored.
  ChangeTracker* changes = nullptr;
};

/// One save, from its plan to its commit. One thread at a time may use it.
///
/// The session must have started. Warnings go to it, and after any failure the caller must abandon
/// it, which deletes the files of a save that cannot have committed. So `store` must outlive the
/// session. The session must outlive the Save, and so must `state` and `stager` unless a snapshot
/// is taken. `stager` may be null if all arrays lie in host memory and no snapshot is taken.
class Save {
 public:
  /// Steps 1 to 3. Collective. Throws if the state cannot be saved: if the ranks disagree on a
  /// tensor, for example, or their shards leave a gap.
  Save(Session& session, Store& store, const State& state, Stager* stager, SaveOptions options);

  /// Step 4, which is optional and not collective. With `overlaps`, the copies of large tensors are
  /// deferred. Returns the arrays of the state that must not change until finish_snapshot().
  std::vector<int> take_snapshot(bool overlaps);
  /// Makes the deferred copies of arrays in host memory. Any thread may call it.
  void finish_snapshot();

  /// Steps 5 to 9. Collective. When it returns, the checkpoint is whole and durable. When it
  /// throws, the directory holds the previous checkpoint or the new one.
  SaveResult write_and_commit(const StepStamp& stamp = {});

  // For an export, which plans as a save does, but writes other files:

  [[nodiscard]] const Manifest& plan() const { return *manifest_; }
  [[nodiscard]] const WriteTasks& write_tasks() const { return write_tasks_; }
  /// Both are null once a snapshot has been taken, and the tasks then need no staging.
  [[nodiscard]] const State* state() const { return state_; }
  [[nodiscard]] Stager* stager() const { return stager_; }

 private:
  // The steps. Each of them is collective.

  /// Steps 1 and 2, with the fingerprints that are known so far.
  Plan describe_and_plan(const Fingerprints& known);
  /// Step 3. Returns whether any replicas differ, and adds their fingerprints to `known`.
  bool find_differing_replicas(const Manifest& plan, const Fingerprinter& fingerprinter,
                               Fingerprints& known);
  void open(const StepStamp& stamp);
  std::vector<WrittenFile> write(FileReuse* reuse);
  void verify(const std::vector<WrittenFile>& written);
  void make_second_copies(const std::vector<WrittenFile>& written, FileReuse* reuse);
  /// Returns SaveResult::owns_directory.
  bool commit_and_clean_up();

  /// On rank 0, waits for the .metadata that write() has begun to build.
  const DcpIndex& await_dcp_index();

  /// The share of SaveOptions::memory for the store's buffers.
  [[nodiscard]] std::int64_t store_bytes() const;
  /// The share for arrays on their way from a device.
  [[nodiscard]] StagingBudget staging_budget() const;

  Session* session_;
  Store* store_;
  const State* state_;
  Stager* stager_;
  SaveOptions options_;
  std::shared_ptr<Manifest> manifest_;
  WriteTasks write_tasks_;
  std::optional<Snapshot> snapshot_;
  Commit commit_;
  DcpIndex dcp_index_;
  std::unique_ptr<Workers> index_builder_;  // last, so that its thread ends before the rest goes
};

}  // namespace shardkeep
