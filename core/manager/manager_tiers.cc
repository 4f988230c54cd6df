// What a manager does only if it has a local tier: draining on request, and loading from that tier.
#include <algorithm>

#include "manager/manager.h"
#include "manager/step_directory.h"
#include "manager/turn.h"
#include "save/copy_checkpoint.h"

namespace shardkeep {
namespace {

/// Collective. The id that rank 0's history has for the step, in its record or for its manifest.
std::string share_id(Session& session, const History& history, std::int64_t step,
                     std::string Step::Record::* id) {
  return session.broadcast([&] {
    const Step* found = history.find(step);
    return found == nullptr ? "" : found->record.*id;
  });
}

}  // namespace

/// Reads both tiers anew. A step that only the local tier has does not count unless some host of
/// this job has each of its files.
void Manager::scan_tiers(Session& session, std::optional<std::int64_t> focus) {
  drainer_->scan(session, focus);
  const std::shared_ptr<Store> local = open_store(Tier::Local, "");
  writer_.scan(session, *local, focus);
  bool has_found_lost = false;
  const History history = writer_.recorded_history();
  for (const Step& step : history.steps) {
    if (!step.is_local || step.is_in_root) continue;
    const auto directory = open_store(Tier::Local, step_name(options_.style, step.number));
    const std::string id = share_id(session, history, step.number, &Step::Record::id);
    if (LocatedCheckpoint::find(session, *directory, id).lost_files().empty()) continue;
    has_found_lost = true;
    drainer_->queue().note_unusable(id);
    if (step.is_abandoned || step.number < history.latest_in_root()) continue;
    session.warn({concat("step ", step.number, " is passed over: it never reached the root, and ",
                         "some of its files were on a host that this job does not have")});
  }
  if (has_found_lost) writer_.scan(session, *local, focus);
}

/// Collective. Copies from the root the files of a step that the local tier has lost. With
/// `checks_all`, damaged files count as lost too.
void Manager::mend_local_step(Session& session, std::int64_t step, bool checks_all) {
  const std::string name = step_name(options_.style, step);
  const std::shared_ptr<Store> local = open_store(Tier::Local, name);
  const std::string id = share_id(session, writer_.recorded_history(), step, &Step::Record::id);
  if (checks_all) {
    const auto damaged =
        remove_damaged_files(session, LocatedCheckpoint::find(session, *local, id));
    if (!damaged.empty()) {
      session.warn(
          {concat(short_list(damaged), " was damaged, so it was replaced; check that disk")});
    }
  }
  const LocatedCheckpoint original = LocatedCheckpoint::find(session, *local, id);
  if (original.lost_files().empty()) return;
  const std::shared_ptr<Store> in_root = open_store(Tier::Root, name);
  const std::string copy_id =
      share_id(session, drainer_->root_history(), step, &Step::Record::manifest_id);
  copy_back_lost_files(session, original, LocatedCheckpoint::find(session, *in_root, copy_id),
                       drainer_->memory());
}

/// Loads a step from the local tier, with what the root can add. Returns nothing, and sets
/// `failure`, if that tier cannot provide it.
std::optional<Restored> Manager::try_to_load_locally(const Step& step, const StepLoader& load,
                                                     std::optional<Clock::Duration> timeout,
                                                     Error& failure) {
  const CallOptions options{.tier = Tier::Local, .step = step.number, .timeout = timeout};
  // Only a load that has failed is worth reading every file for.
  for (const bool checks_all : {false, true}) {
    try {
      if (step.is_in_root) {
        call("prepare", options,
             [&](const auto& session) { mend_local_step(*session, step.number, checks_all); });
      }
      return load_step(options, load);
    } catch (const Error& error) {
      const bool has_failed_disk = kind_of(error.code()) == ErrorKind::Storage;
      if (!is_checkpoints_fault(error.code()) && !(has_failed_disk && step.is_in_root)) throw;
      failure = error;
    }
    if (!step.is_in_root) break;
  }
  return std::nullopt;
}

/// Begins to drain the latest step, which an earlier job may have been killed over.
void Manager::resume_draining() {
  must_resume_drain_ = false;
  call("drain to", {}, [&](const std::shared_ptr<Session>& session) {
    const History history = writer_.recorded_history();
    const std::optional<std::int64_t> latest = history.latest();
    if (latest && !history.find(*latest)->is_in_root) drainer_->queue().request(*latest);
    drainer_->begin(*session);
  });
}

/// Drains `step`, or else the latest, unless the root has it. Throws if it cannot.
void Manager::drain_now(std::optional<std::int64_t> step, std::optional<Clock::Duration> patience) {
  const CallOptions options{.timeout = patience, .waits_for_progress = true};
  await_all_saves();
  call("drain to", options, [&](const std::shared_ptr<Session>& session) {
    DrainQueue& queue = drainer_->queue();
    require_same_step(*session,
                      step ? StepChoice{StepChoice::Kind::Numbered, *step} : StepChoice{});
    // A save that has failed may have committed all the same.
    const std::shared_ptr<Store> local = open_store(Tier::Local, "");
    writer_.scan(*session, *local);
    History before = writer_.recorded_history();
    const std::optional<std::int64_t> wanted = step ? step : before.latest();
    const auto is_missing = [&] {
      const History now = with_later_root(before, drainer_->root_history());
      const Step* found = wanted ? now.find(*wanted) : nullptr;
      return found != nullptr && !found->is_in_root;
    };
    // A step that was drained some time ago may since have gone, and the whole root with it.
    if (wanted && !session->broadcast(is_missing)) {
      drainer_->use_root(*session, [&](Store& root, RunWriter& /*writer*/) {
        drainer_->check_root(*session, root, wanted);
      });
      writer_.scan(*session, *local);
      before = writer_.recorded_history();
    }
    if (const Step* found = wanted ? before.find(*wanted) : nullptr) queue.demand(*found);
    queue.take_failure();  // it is tried again now
    drainer_->begin(*session);
    drainer_->use_root(*session, [](Store& /*root*/, RunWriter& /*writer*/) {});
    session->broadcast([&] {
      const std::optional<Error> unseen = queue.take_failure();
      if (!is_missing()) {
        if (unseen) throw Error(*unseen);
        return true;
      }
      const Error cause = queue.last_failure().value_or(
          Error("it is not on the run's live line", ErrorCode::Usage));
      throw cause.within(concat("step ", wanted.value_or(0), " is only in the local tier: "));
    });
  });
}

void Manager::drain(std::optional<Clock::Duration> patience) {
  const Turn turn(*this);
  if (drainer_) drain_now(/*step=*/std::nullopt, patience);
}

void Manager::stop_draining() {
  if (!drainer_ || drainer_->stop()) return;
  // The manager is never deleted then, so that the process can end without its stuck thread.
  static_cast<void>(new std::shared_ptr(shared_from_this()));  // NOLINT(*-NewDeleteLeaks)
}

/// Deletes a step from both tiers. The local one goes first, as it would be drained again.
void Manager::remove_from_tiers(Session& session, std::int64_t step) {
  const std::shared_ptr<Store> local = open_store(Tier::Local, "");
  drainer_->use_root(session, [&](Store& root, RunWriter& root_writer) {
    root_writer.scan(session, root, step);
    const History history = writer_.recorded_history();
    const bool is_local = history.find(step) != nullptr && history.find(step)->is_local;
    const bool is_in_root =
        root_writer.recorded_history().find(step) != nullptr || root_writer.is_unfinished(step);
    if (is_in_root || !is_local) root_writer.require_removable(root, step);
    if (is_local) writer_.remove(session, *local, step);
    if (is_in_root) root_writer.remove(session, root, step);
  });
  writer_.scan(session, *local);
}

}  // namespace shardkeep
