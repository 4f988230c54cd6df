// The manager's sessions, and its saves. manager_restore.cc has its loads, and manager_tiers.cc
// what it does with a local tier.
#include "manager/manager.h"

#include <unistd.h>

#include "base/advice.h"
#include "manager/step_directory.h"
#include "manager/turn.h"

namespace shardkeep {
namespace {

/// Collective. The manager's own channels on `group`, under a name that no other manager has.
std::deque<Channel> open_channels(Session& session, Group& group, int pending_saves) {
  const std::string name =
      session.broadcast([&] { return "manager/" + to_hex(session.clock().random(), 16); });
  std::deque<Channel> channels;
  channels.emplace_back(group, name);
  for (int slot = 0; slot < pending_saves && pending_saves > 1; ++slot) {
    channels.emplace_back(group, concat(name, "/", slot));
  }
  return channels;
}

Schedule::Rules rules_of(const ManagerOptions& options) {
  Schedule::Rules rules = options.schedule;
  rules.has_local_tier = options.local.has_value();
  return rules;
}

/// Collective. Null without a local tier.
std::unique_ptr<Drainer> make_drainer(Session& session, Group& channel,
                                      const ManagerOptions& options) {
  if (!options.local) return nullptr;
  return std::make_unique<Drainer>(
      session, channel,
      DrainerOptions{.open_root = options.open_store,
                     .open_local = options.local->open_store,
                     .root_path = options.resolved_root,
                     .retention = options.retention,
                     .ranking = options.ranking,
                     .session = options.session,
                     .memory = options.local->memory,
                     .on_thread_start = options.local->on_thread_start});
}

/// The options for the writer of the tier that saves go to.
WriterOptions writer_options(const ManagerOptions& options, Drainer* drainer) {
  WriterOptions chosen{.style = options.style,
                       .retention = options.retention,
                       .ranking = options.ranking,
                       .least_stable_bytes = options.least_stable_bytes};
  if (!options.local) return chosen;
  chosen.retention = {.last = options.local->keep, .keeps_only_live = true};
  chosen.drain_queue = &drainer->queue();
  return chosen;
}

}  // namespace

Manager::Manager(Session& session, Group& group, ManagerOptions options)
    : options_(std::move(options)),
      clock_(options_.session.clock),
      process_(::getpid()),
      channels_(open_channels(session, group, options_.pending_saves)),
      schedule_(session, group, channels_.front().name() + "/schedule", options_.session,
                rules_of(options_)),
      queue_(*clock_),
      drainer_(make_drainer(session, channels_.front(), options_)),
      writer_(writer_options(options_, drainer_.get())) {
  if (!options_.schedule.signals.empty()) neighbours_ = Watchdog::find_neighbours(session);
  scan(session);
  writer_.accept_history();
  publish_history();
}

std::shared_ptr<Store> Manager::open_store(Tier tier, const std::string& name) const {
  return (tier == Tier::Local && options_.local ? options_.local->open_store
                                                : options_.open_store)(name);
}

std::shared_ptr<Session> Manager::make_session(Group& channel, const char* verb,
                                               const CallOptions& call) {
  if (::getpid() != process_ && (channel.size() > 1 || drainer_)) {
    fail(ErrorCode::Usage, "a forked process is not one of the ranks", advice(Advice::ManageAlone));
  }
  const std::string name = call.step ? "/" + call.directory(options_.style) : "";
  SessionOptions options = options_.session;
  options.timeout = call.timeout.value_or(options.timeout);
  options.waits_for_progress |= call.waits_for_progress;
  if (watchdog_) {
    options.require_peers = [watchdog = std::weak_ptr(watchdog_)] {
      if (const auto alive = watchdog.lock()) alive->require_peers();
    };
  }
  // Local directories may have any paths, so the ranks compare their root's.
  const Call named = call.tier == Tier::Local && options_.local
                         ? Call{verb, drainer_->root_path() + name, options_.local->path + name}
                         : Call{verb, options_.typed_root + name, options_.resolved_root + name};
  return std::make_shared<Session>(channel, named, options);
}

/// Waits until at most `allowed` saves are pending. The time counts against the session's deadline.
void Manager::await_queue(Session& session, std::size_t allowed) {
  sleep_until(*clock_, [&] {
    if (queue_.pending() <= allowed && !options_.is_root_busy()) return true;
    options_.session.interrupt();
    if (session.is_overdue()) throw session.skip("waiting for the save before it");
    return false;
  });
}

void Manager::require_no_unseen_failure() {
  if (const auto failure = queue_.take_unseen_failure()) {
    throw failure->within("an earlier save failed in the background: ");
  }
  if (!drainer_) return;
  drainer_->require_responsive();
  if (const auto failure = drainer_->queue().take_failure()) {
    throw failure->within("the latest steps are only in the local tier: ");
  }
}

/// Runs `work` in a session of its own, after the pending saves.
Totals Manager::call(const char* verb, const CallOptions& options, const Work& work) {
  const auto session = make_session(channels_.front(), verb, options);
  await_queue(*session, 0);
  const Totals totals = session->run([&] { work(session); });
  collect_warnings(session->take_warnings());
  publish_history();
  return totals;
}

/// Runs `work` with the root's store and writer. With a local tier, it waits for a running drain.
void Manager::call_on_root(const char* verb, const RootWork& work,
                           std::optional<Clock::Duration> timeout) {
  call(verb, {.timeout = timeout}, [&](const std::shared_ptr<Session>& session) {
    if (!drainer_) {
      work(*session, *options_.open_store(""), writer_);
      return;
    }
    drainer_->use_root(*session,
                       [&](Store& root, RunWriter& writer) { work(*session, root, writer); });
    writer_.scan(*session, *open_store(Tier::Local, ""));
  });
}

/// Reads the run's whole history anew.
void Manager::scan(Session& session, std::optional<std::int64_t> focus) {
  if (drainer_) {
    scan_tiers(session, focus);
  } else {
    writer_.scan(session, *options_.open_store(""), focus);
  }
}

/// Reads the tier that saves go to. It never waits for a drain.
void Manager::rescan_first_tier(std::optional<Clock::Duration> timeout) {
  call("list the steps in", {.tier = first_tier(), .timeout = timeout},
       [&](const auto& session) { writer_.scan(*session, *open_store(first_tier(), "")); });
}

void Manager::collect_warnings(const std::vector<std::string>& warnings) {
  const std::scoped_lock lock(mutex_);
  warnings_.insert(warnings_.end(), warnings.begin(), warnings.end());
}

std::vector<std::string> Manager::take_warnings() {
  const std::scoped_lock lock(mutex_);
  return std::exchange(warnings_, {});
}

/// Copies the writer's history to where history() can read it while a save is using the writer.
void Manager::publish_history() {
  History history = writer_.history();
  const std::scoped_lock lock(mutex_);
  history_ = std::move(history);
}

/// What every training step does, saved or not: records a rollback, and asks the schedule.
Schedule::Decision Manager::decide(std::int64_t step) {
  watch_signals();
  if (watchdog_) watchdog_->note_training();
  // A rollback lasts from the first step after it, whether that is saved or not.
  if (has_restored_ && writer_.remember_training(step)) {
    call("record the restore in", {.tier = first_tier()}, [&](const auto& session) {
      writer_.record_restore(*session, *open_store(first_tier(), ""));
    });
    must_resume_drain_ = drainer_ != nullptr;
  }
  if (must_resume_drain_) resume_draining();
  has_restored_ = has_restored_ && writer_.is_restore_undecided();
  // An agreement times out by itself, and names the rank at fault. This is for a silent store.
  const Clock::Duration deadline = clock_->now() + options_.session.timeout + (2 * limits::kGrace);
  try {
    return schedule_.decide(step, [&] {
      options_.session.interrupt();
      if (watchdog_) watchdog_->require_peers();
      if (clock_->now() < deadline) return;
      throw Error("the rendezvous store did not answer in time", ErrorCode::TimedOut);
    });
  } catch (const Error& error) {
    throw error.within(concat("cannot agree whether to save step ", step, ": "), /*key=*/"",
                       options_.resolved_root);
  }
}

bool Manager::should_save(std::int64_t step) {
  const Turn turn(*this);
  return decide(step) != Schedule::Decision::Skip;
}

std::optional<SaveOutcome> Manager::save(std::int64_t step, const SaveRequest& request,
                                         const std::shared_ptr<SaveJob>& job) {
  const Turn turn(*this);
  const Schedule::Decision decision = decide(step);
  if (decision == Schedule::Decision::Skip && !request.is_forced) return std::nullopt;
  // The last step races the scheduler's deadline, so it gets neither a snapshot nor a low priority.
  const bool is_last = decision == Schedule::Decision::SaveAndStop;
  const bool is_in_background = request.is_in_background && !is_last;
  const bool has_slot = is_in_background && options_.pending_saves > 1;

  Group& channel = channels_.at(has_slot ? 1 + (background_saves_++ % options_.pending_saves) : 0);
  const auto session = make_session(channel, "save", {.tier = first_tier(), .step = step});
  await_queue(*session, has_slot ? options_.pending_saves - 1 : 0);
  std::shared_ptr<Store> root;
  std::shared_ptr<Store> directory;
  SaveJob::Planned planned;
  SaveOutcome so_far;
  session->guard([&] {
    session->start();
    while (is_last && queue_.take_unseen_failure())
      continue;  // it is logged, and must not stop this
    if (is_last && drainer_) drainer_->queue().take_failure();  // the drain is tried again
    require_no_unseen_failure();
    root = open_store(first_tier(), "");
    directory = open_store(first_tier(), step_name(options_.style, step));
    require_savable(history(/*is_fresh=*/false), options_.style, step, /*is_fresh=*/false);
    // Stable files are of no use where the storage can neither link nor copy them.
    const bool can_reuse =
        root->traits().can_clone || (drainer_ && options_.open_store("")->traits().can_clone);
    planned = job->plan(session, directory,
                        can_reuse ? std::optional(writer_.stability()) : std::nullopt);
    schedule_.note_save();
    const bool is_for_root = schedule_.take_turn_of_root(step, request.is_forced || is_last);
    if (!is_in_background) {
      so_far = write(*session, *root, step, planned, is_for_root);
      return;
    }
    job->take_snapshot();
    so_far.warnings = session->take_warnings();
    session->ignore_interrupts();
    queue_.push(job, [self = shared_from_this(), session, root, directory, step, planned,
                      is_for_root, job = job.get()](const auto& await_turn) {
      SaveOutcome outcome;
      try {
        session->guard([&] {
          job->finish_snapshot();
          await_turn();
          outcome = self->write(*session, *root, step, planned, is_for_root);
        });
      } catch (const Error& error) {
        outcome.failure = error;
      }
      return outcome;
    });
  });
  if (is_last) {
    if (drainer_) drain_now(step);
    schedule_.note_stop();
    should_stop_ = true;
  }
  return so_far;
}

/// Commits a planned save and ends its session, in the foreground or on the save's thread.
SaveOutcome Manager::write(Session& session, Store& root, std::int64_t step,
                           const SaveJob::Planned& planned, bool is_for_root) {
  const auto write_and_commit = [&](const StepStamp& stamp) {
    try {
      return planned.save->write_and_commit(stamp);
    } catch (const Error& error) {
      if (!options_.local || error.code() != ErrorCode::NoSpace) throw;
      throw error.within(concat("the local directory is too small; it needs room for this host's ",
                                "share of ", options_.local->keep + 2, " steps: "));
    }
  };
  const SaveResult saved =
      writer_.save(session, root, step,
                   {.write_and_commit = write_and_commit,
                    .metric = planned.metric,
                    .has_stable_files = planned.save->plan().stable_arrays > 0});
  if (drainer_) {
    if (is_for_root) drainer_->queue().request(step);
    drainer_->begin(session);
  }
  publish_history();
  return {.id = saved.plan->id, .totals = session.finish(), .warnings = session.take_warnings()};
}

void Manager::await_all_saves() {
  if (caller_ == std::this_thread::get_id() && queue_.is_launching()) Turn::fail_for_nested_call();
  sleep_until(*clock_, [&] {
    if (queue_.pending() == 0) return true;
    options_.session.interrupt();
    return false;
  });
}

void Manager::wait() {
  await_all_saves();
  if (const auto failure = queue_.take_unseen_failure()) throw Error(*failure);
}

void Manager::set_pinned(std::int64_t step, bool is_pinned) {
  const Turn turn(*this);
  if (drainer_ && is_pinned) drain_now(step);
  call_on_root(is_pinned ? "pin a step in" : "unpin a step in",
               [&](Session& session, Store& root, RunWriter& writer) {
                 require_same_step(session, {StepChoice::Kind::Numbered, step});
                 writer.set_pinned(session, root, step, is_pinned);
               });
}

void Manager::remove(std::int64_t step) {
  const Turn turn(*this);
  call("delete a step in", {}, [&](const std::shared_ptr<Session>& session) {
    require_same_step(*session, {StepChoice::Kind::Numbered, step});
    if (drainer_) {
      remove_from_tiers(*session, step);
    } else {
      writer_.remove(*session, *options_.open_store(""), step);
    }
  });
}

bool Manager::set_metric(std::int64_t step, std::optional<double> metric) {
  const Turn turn(*this);
  bool is_set = false;
  // With a local tier the note goes there, and a drain forwards it.
  call("set a metric in", {.tier = first_tier()}, [&](const std::shared_ptr<Session>& session) {
    require_same_step(*session, {StepChoice::Kind::Numbered, step});
    is_set = writer_.set_metric(*session, *open_store(first_tier(), ""), step, metric);
    if (drainer_) drainer_->begin(*session);
  });
  return is_set;
}

void Manager::refresh() {
  const Turn turn(*this);
  call("list the steps in", {}, [&](const std::shared_ptr<Session>& session) {
    scan(*session);
    writer_.accept_history();
  });
}

History Manager::history(bool is_fresh) {
  // The caller's own code may ask from within a call, as a state_dict() that records the best step.
  if (is_fresh && caller_ != std::this_thread::get_id()) {
    await_all_saves();
    if (channels_.front().size() == 1) {
      const Turn turn(*this);
      rescan_first_tier();
    }
  }
  const History root = drainer_ ? drainer_->root_history() : History{};
  const std::scoped_lock lock(mutex_);
  return drainer_ ? with_later_root(history_, root) : history_;
}

void Manager::watch_signals() {
  if (watchdog_ || options_.schedule.signals.empty()) return;
  schedule_.watch();
  watchdog_ = std::make_shared<Watchdog>(channels_.front(), options_.schedule.signals, neighbours_);
}

int Manager::stop_watching() {
  watchdog_.reset();
  return schedule_.stop_watching();
}

}  // namespace shardkeep
