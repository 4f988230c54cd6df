// The steps of a load, in their order.
#include "load/load.h"

#include "load/map/result_checks.h"
#include "manager/step_directory.h"
#include "store/subdirectory.h"

namespace shardkeep {

LoadOutcome load(Session& session, Store& store, const CheckpointChoice& choice,
                 const LoadOptions& options, LoadTarget& target) {
  Checkpoint checkpoint(store, resolve_path(session, store, choice));
  return load(session, checkpoint, options, target);
}

LoadOutcome load(Session& session, Checkpoint& checkpoint, const LoadOptions& options,
                 LoadTarget& target) {
  if (options.dequantizes || options.layout_map)
    checkpoint.map(session, options.layout_map, options.dequantizes, options.memory);
  if (const auto selection = target.select(checkpoint)) checkpoint.select(*selection);

  session.enter("collecting the state");
  const State& state = target.describe(checkpoint);

  LoadOutcome outcome;
  std::vector<ResultNode> result = checkpoint.match(session, state, options.match, outcome.match);
  session.warn(outcome.match.warnings);
  require_kept_in_place(checkpoint.manifest(), state, result);
  require_scales_loaded(checkpoint.manifest(), result);

  read_leaves(session, checkpoint, target.accept(std::move(result), outcome.match), options.memory,
              options.sharing);

  outcome.unverified_bytes = checkpoint.finish_checks(session, options.memory);

  session.enter("restoring the state");
  target.hand_over(outcome);
  return outcome;
}

void read_leaves(Session& session, Checkpoint& checkpoint, LeafReceiver& receiver,
                 std::int64_t memory, ReadSharing sharing) {
  const auto read_pickles = [&](const PickleReads& reads) {
    if (reads.decode) checkpoint.read_items(session, reads.pieces, memory, reads.decode);
  };
  read_pickles(receiver.values());

  receiver.allocate();
  std::vector<std::vector<Overlap>> overlaps;
  if (checkpoint.may_have_opaque_pieces()) {
    overlaps = checkpoint.find_opaque(session, receiver.wanted_boxes(), memory);
  }
  const TensorReads tensors = receiver.plan_tensors(overlaps);

  read_pickles(tensors.subclass_checks);
  checkpoint.read(session, tensors.elements,
                  {.stager = tensors.stager, .memory = memory, .sharing = sharing});
  read_pickles(tensors.subclass_fills);
  receiver.finish();
}

ResolvedCheckpoint resolve_path(Session& session, Store& store, const CheckpointChoice& choice) {
  if (!choice.step || choice.step->kind == StepChoice::Kind::Unstated) {
    ResolvedCheckpoint found =
        resolve_checkpoint(session, store, choice.prefer, /*may_be_run=*/choice.step.has_value());
    if (!found.is_run) return found;
  }
  const std::string name = find_step_directory(session, store, choice.step.value_or(StepChoice{}));
  const auto directory = std::make_shared<Subdirectory>(store, name);
  session.narrow_path(name);
  try {
    // A step is its checkpoint, even if a model's weights have been exported beside that.
    const Prefer prefer = choice.prefer == Prefer::Neither ? Prefer::Checkpoint : choice.prefer;
    ResolvedCheckpoint found = resolve_checkpoint(session, *directory, prefer);
    found.step_directory = directory;
    return found;
  } catch (const Error& error) {
    // The step was whole a moment ago, when the run was listed.
    const bool is_gone = error.code() == ErrorCode::NoCheckpoint ||
                         error.code() == ErrorCode::Unfinished || error.code() == ErrorCode::Stale;
    // Another stack's step may have been listed by its name alone.
    const bool was_checked =
        step_number(StepStyle::Native, name) || step_number(StepStyle::Xla, name);
    if (!is_gone || !was_checked) throw;
    fail(ErrorCode::StepDeleted, "the step was deleted just as it was opened; load it again");
  }
}

void retry_if_step_deleted(const std::function<void()>& call) {
  for (int attempt = 1;; ++attempt) {
    try {
      call();
      return;
    } catch (const Error& error) {
      if (error.code() != ErrorCode::StepDeleted || attempt == limits::kOvertakenLoads) throw;
    }
  }
}

}  // namespace shardkeep
