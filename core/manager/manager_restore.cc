// The manager's loads: for a trainer that resumes, and for an evaluator that follows a run.
#include <algorithm>
#include <ranges>

#include "base/advice.h"
#include "directory/store_scope.h"
#include "formats/folder_search.h"
#include "formats/foreign_run.h"
#include "manager/manager.h"
#include "manager/step_directory.h"
#include "manager/turn.h"

namespace shardkeep {
namespace {

/// Throws for a step that the run lists and that cannot be loaded, with the details of `failure`.
[[noreturn]] void fail_for_step(const Error& failure, const std::string& message) {
  ErrorDetails details = failure.details();
  details.code = ErrorCode::Damaged;
  fail(details, message);
}

std::string joined(const std::vector<Error>& failures) {
  std::string text;
  for (const Error& failure : failures) text += concat(text.empty() ? "" : "; ", failure.what());
  return text;
}

}  // namespace

bool is_checkpoints_fault(ErrorCode code) {
  return code == ErrorCode::Damaged || code == ErrorCode::FileLost ||
         code == ErrorCode::FileNotFound || code == ErrorCode::Stale ||
         code == ErrorCode::Unfinished || code == ErrorCode::NoCheckpoint;
}

/// Has `load` read the step that `options` name, from their tier.
Restored Manager::load_step(const CallOptions& options, const StepLoader& load) {
  const std::int64_t step = options.step.value_or(0);
  const Totals totals = call("load", options, [&](const std::shared_ptr<Session>& session) {
    load(step, session, open_store(options.tier, options.directory(options_.style)), options.tier);
  });
  writer_.remember_loaded(step);
  return {.step = step, .totals = totals};
}

/// Loads one step, and sets either `restored` or `failure`. After a failure it reads the history
/// anew, to tell a damaged step from one that a trainer has deleted or replaced meanwhile.
Manager::LoadResult Manager::try_to_load(const Step& step, const StepLoader& load,
                                         std::optional<Clock::Duration> timeout, Restored& restored,
                                         Error& failure) {
  if (step.is_local) {
    if (const auto loaded = try_to_load_locally(step, load, timeout, failure)) {
      restored = *loaded;
      return LoadResult::Loaded;
    }
    drainer_->queue().note_unusable(step.record.id);
    if (!step.is_in_root) return LoadResult::Damaged;
    collect_warnings({concat("step ", step.number, " is read from the root: ", failure.what())});
  }
  try {
    // A front end looks up in the history where another stack's step lies.
    if (!step.foreign_directory.empty()) publish_history();
    restored = load_step(
        {.step = step.number, .foreign_directory = step.foreign_directory, .timeout = timeout},
        load);
    return LoadResult::Loaded;
  } catch (const Error& error) {
    if (!is_checkpoints_fault(error.code())) throw;
    failure = error;
  }
  const ErrorCode code = failure.code();
  call("list the steps in", {.timeout = timeout},
       [&](const auto& session) { scan(*session, step.number); });
  const History now = history(/*is_fresh=*/false);
  const Step* same = now.find(step.number);
  if (same == nullptr || same->time != step.time || code == ErrorCode::Stale)
    return LoadResult::Overtaken;
  if (same->kind == Step::Kind::Linked) {
    failure = failure.within(concat("step ", step.number,
                                    " is a link, and what it leads to cannot be loaded; ",
                                    "mount that place, or remove the link: "));
  }
  writer_.remember_damaged(step.number);
  // A file that is missing proves nothing yet: it may be on a host that this job does not have.
  if (code == ErrorCode::Damaged && same->kind == Step::Kind::Managed) {
    succeeds([&] {  // a reader may have no right to write
      call_on_root(
          "record damage in",
          [&](Session& session, Store& root, RunWriter& writer) {
            writer.record_damage(session, root, step);
          },
          timeout);
    });
  }
  publish_history();
  return LoadResult::Damaged;
}

/// Throws unless the root may be taken for that of a new run.
void Manager::require_new_run(const RestoreRequest& request) {
  std::string found;
  std::string why_none;  // if it is the root of another stack's run
  call_on_root(
      "list the steps in",
      [&](Session& session, Store& root, RunWriter& writer) {
        const StoreScope scope(session, root);
        const auto is_unfinished_step = [&](const std::string& name) {
          const auto number = step_number(options_.style, name);
          return number && writer.is_unfinished(*number);
        };
        found = session.maximum(
            writer.is_owner() ? find_anything_like_checkpoint(root, is_unfinished_step) : "");
        if (found.empty()) return;
        why_none = session.maximum(
            writer.is_owner() ? find_foreign_run(root, names_in(root, ""), StepSearch::Any).why_none
                              : "");
      },
      request.timeout);
  const std::string lack = concat("there is no whole step in ", options_.resolved_root);
  if (!why_none.empty())
    fail({.code = ErrorCode::Conflict, .path = options_.resolved_root}, lack, ": ", why_none);
  if (!found.empty()) {
    const std::string what = found == options_.resolved_root ? "that directory itself" : found;
    fail({.code = ErrorCode::Conflict, .path = options_.resolved_root}, lack, ", but ", what,
         " looks like a checkpoint", advice(Advice::LoadDirectly));
  }
  if (request.may_be_new) return;
  fail({.code = ErrorCode::NoCheckpoint, .path = options_.resolved_root}, lack,
       advice(Advice::StartNewRun));
}

/// Lets the run go on from a step that has been loaded. `damage` is why later ones could not be.
void Manager::accept_restore(std::int64_t step, const std::vector<Error>& damage,
                             std::optional<Clock::Duration> timeout) {
  // Whether this was a rollback depends on the latest step, which a failed local one is not.
  if (drainer_ && !damage.empty()) rescan_first_tier(timeout);
  must_resume_drain_ = drainer_ != nullptr;
  writer_.accept_history();
  writer_.remember_restored(step);
  has_restored_ = true;
  publish_history();
  if (!damage.empty()) collect_warnings({concat("fell back to step ", step, ": ", joined(damage))});
}

std::optional<Restored> Manager::restore(const RestoreRequest& request, const StepLoader& load) {
  const Turn turn(*this);
  call("list the steps in", {.timeout = request.timeout}, [&](const auto& session) {
    require_same_step(*session, request.step);
    require_no_unseen_failure();
    scan(*session, request.step.focus());
  });

  std::set<std::pair<std::int64_t, std::int64_t>> failed;
  std::vector<Error> damage;
  for (int overtaken = 0;;) {
    const History now = writer_.recorded_history();
    std::vector<std::int64_t> steps = candidate_steps(now, request.step, options_.resolved_root);
    if (steps.empty() && damage.empty() && overtaken == 0) {
      require_new_run(request);
      writer_.accept_history();
      return std::nullopt;
    }
    std::erase_if(steps, [&](std::int64_t number) {
      return failed.contains({number, now.find(number)->time});
    });
    if (steps.empty() && damage.empty()) {
      fail({.code = ErrorCode::Damaged, .path = options_.resolved_root},
           "no step can be loaded: all are gone");
    }
    if (steps.empty()) fail_for_step(damage.front(), "no step can be loaded: " + joined(damage));

    const Step& step = *now.find(steps.front());
    Restored restored;
    Error failure("");
    const LoadResult result = try_to_load(step, load, request.timeout, restored, failure);
    if (result == LoadResult::Loaded) {
      accept_restore(step.number, damage, request.timeout);
      return restored;
    }
    if (result == LoadResult::Overtaken) {
      if (++overtaken < limits::kOvertakenLoads) continue;
      throw Error(
          concat("the run has deleted ", overtaken, " steps in a row while they were being ",
                 "loaded; have it keep more, or save less often: ", failure.what()),
          ErrorCode::Stale);
    }
    // A step that never reached the root was never promised to outlive its hosts' disks.
    const bool may_pass_over = !step.is_in_root && request.step.kind != StepChoice::Kind::Numbered;
    if (!request.falls_back && !may_pass_over) {
      fail_for_step(failure, failure.what() + (steps.size() > 1 ? advice(Advice::FallBack) : ""));
    }
    failed.emplace(step.number, step.time);
    damage.push_back(failure);
    // The local step is no longer part of the run, and the root may have an earlier save of it.
    if (may_pass_over) rescan_first_tier(request.timeout);
  }
}

std::optional<Restored> Manager::follow(Follower& follower, const StepLoader& load) {
  const Turn turn(*this);
  if (drainer_) {
    fail(ErrorCode::Usage, "an evaluator follows the root; give its manager no local directory");
  }
  const Clock::Duration start = follower.waiting_since.value_or(clock_->now());
  follower.waiting_since.reset();
  for (;;) {
    bool is_out_of_patience = false;
    call("list the steps in", {}, [&](const std::shared_ptr<Session>& session) {
      scan(*session);
      is_out_of_patience = session->broadcast(
          [&] { return follower.patience && clock_->now() - start >= *follower.patience; });
    });
    const History now = writer_.recorded_history();
    const auto next = std::ranges::find_if(now.steps, [&](const Step& step) {
      return step.is_live() && step.number > follower.after.value_or(-1) &&
             !follower.seen.contains({step.number, step.time});
    });
    if (next == now.steps.end()) {
      // A fixed share of the wait so far, so that a run which saves rarely is rarely listed.
      const auto share = std::clamp<Clock::Duration>(
          (clock_->now() - start) / 8, limits::kPollInterval, limits::kFollowInterval);
      follower.pause = std::min(share, options_.session.timeout / 4);
      follower.waiting_since = start;
      if (is_out_of_patience) follower.pause = follower.waiting_since = std::nullopt;
      if (is_out_of_patience && now.steps.empty()) {
        collect_warnings(
            {concat("no step has appeared in ", options_.resolved_root, "; check the path")});
      }
      Watchdog::note_waiting(!is_out_of_patience);
      return std::nullopt;
    }
    Watchdog::note_waiting(false);
    Restored restored;
    Error failure("");
    const LoadResult result = try_to_load(*next, load, std::nullopt, restored, failure);
    if (result == LoadResult::Damaged && !follower.falls_back) {
      fail_for_step(failure, failure.what() + advice(Advice::FallBack));
    }
    follower.seen.emplace(next->number, next->time);
    if (result == LoadResult::Loaded) return restored;
    if (result == LoadResult::Damaged)
      collect_warnings({concat("passed over step ", next->number, ": ", failure.what())});
  }
}

}  // namespace shardkeep
