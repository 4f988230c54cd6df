// The entry point of a load. Python, the C++ library and the simulation all call load(), so the
// order of its collective steps is written down once. A front end takes part as a LoadTarget: it
// describes its state, provides memory and decodes values. Only in describe() may it make
// collective calls of its own.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "load/checkpoint.h"
#include "manager/step_choice.h"

namespace shardkeep {

/// Which checkpoint a path stands for.
struct CheckpointChoice {
  Prefer prefer = Prefer::Neither;
  /// If set, the path may be the root of a run, and then stands for this step.
  std::optional<StepChoice> step = {};
};

struct LoadOptions {
  MatchOptions match = {};
  /// Bytes of host memory for buffers, and for tensors on their way to a device.
  std::int64_t memory = limits::kDefaultMemory;
  ReadSharing sharing = ReadSharing::Default;
  /// Dequantizing comes first, then the layout map, and then any selection.
  bool dequantizes = false;
  LayoutMap layout_map = {};
};

/// What a load has found. It is the same on all ranks.
struct LoadOutcome {
  MatchReport match = {};
  /// The bytes that all ranks together have read of a foreign checkpoint and could not verify.
  std::int64_t unverified_bytes = 0;
};

/// Pickled pieces to read, which are values or shards of tensor subclasses.
struct PickleReads {
  std::vector<PieceId> pieces = {};
  /// Gets each piece in turn. A front end that cannot decode pickles leaves it empty on all ranks,
  /// and the step is then skipped.
  TakeItem decode = {};
};

/// How to fill a rank's tensors, in the order in which it is done.
struct TensorReads {
  /// Shards of tensor subclasses are read twice, since all at once could exceed the memory. This
  /// first pass only checks them, so that a misfit is refused before any tensor has changed.
  PickleReads subclass_checks = {};
  /// The tensors, or parts of tensors, that are stored as plain elements.
  Destinations elements = {};
  /// Brings `elements` to their devices. It may be null if all lie in host memory.
  Stager* stager = nullptr;
  PickleReads subclass_fills = {};
};

/// The front end's side of reading the leaves of a matched tree. read_leaves() calls the methods in
/// the order below, on the caller's thread. An exception from any of them fails the load.
class LeafReceiver {
 public:
  virtual ~LeafReceiver() = default;

  /// The values to read: the leaves that are not tensors.
  virtual PickleReads values() { return {}; }
  /// Provides memory for each tensor that is not filled in place.
  virtual void allocate() {}
  /// The boxes that each tensor wants, with no need of addresses. Called only if the checkpoint may
  /// hold tensor subclasses.
  virtual Destinations wanted_boxes() = 0;
  /// `overlaps` is what Checkpoint::find_opaque() says of wanted_boxes(), or is empty if that was
  /// not called.
  virtual TensorReads plan_tensors(const std::vector<std::vector<Overlap>>& overlaps) = 0;
  /// Called once all leaves have been read.
  virtual void finish() {}
};

/// The front end's side of a load. load() calls each method once, in the order below, on the
/// caller's thread. An exception from any of them fails the load.
class LoadTarget {
 public:
  virtual ~LoadTarget() = default;

  /// Which saved entries to load, and under which names. Nothing takes all, as they are.
  virtual std::optional<Selection> select(const Checkpoint& /*checkpoint*/) { return std::nullopt; }
  /// The state to fill, which must last until the load ends. Where its form depends on saved
  /// values, as an optimizer's does, all ranks may first read those with read_leaves().
  virtual const State& describe(Checkpoint& checkpoint) = 0;
  /// Takes the tree that the load will return, once the states of all ranks have matched. The
  /// receiver must last until the load ends.
  virtual LeafReceiver& accept(std::vector<ResultNode> result, const MatchReport& report) = 0;
  /// Gives the loaded and verified state to the caller's objects.
  virtual void hand_over(const LoadOutcome& /*outcome*/) {}
};

/// Collective. Loads the checkpoint at the root of `store` into `target`. It changes no tensor
/// before the states of all ranks have matched and every file is known to be there. After a later
/// failure, such as a block that fails its checksum, the tensors' contents are undefined.
LoadOutcome load(Session& session, Store& store, const CheckpointChoice& choice,
                 const LoadOptions& options, LoadTarget& target);

/// Collective. The same, for a caller that has opened the checkpoint already.
LoadOutcome load(Session& session, Checkpoint& checkpoint, const LoadOptions& options,
                 LoadTarget& target);

/// Runs `call`, which is a whole session around load(). If the path is a run's root and retention
/// deletes the chosen step meanwhile, the call fails on all ranks. It is then run again, a few
/// times at most, and so chooses another step. Any other Error passes through.
void retry_if_step_deleted(const std::function<void()>& call);

/// Collective. The first step of a load: finds the checkpoint that a path stands for.
ResolvedCheckpoint resolve_path(Session& session, Store& store, const CheckpointChoice& choice);

/// Collective. The step of a load that reads the values and tensors of a matched tree.
void read_leaves(Session& session, Checkpoint& checkpoint, LeafReceiver& receiver,
                 std::int64_t memory, ReadSharing sharing = ReadSharing::Default);

}  // namespace shardkeep
