#include "manager/tiers/drainer.h"

#include <unistd.h>

#include "communication/channel.h"
#include "directory/store_scope.h"
#include "manager/step_directory.h"
#include "manager/tiers/tier_marks.h"
#include "save/copy_checkpoint.h"

namespace shardkeep {

Drainer::Drainer(Session& session, Group& group, DrainerOptions options)
    : group_(&group),
      options_(std::move(options)),
      process_(::getpid()),
      queue_(options_.retention, session.clock(), options_.session.timeout),
      writer_({.retention = options_.retention, .ranking = options_.ranking}),
      changed_(Threads::current().make_condition()) {
  std::tie(tag_, options_.root_path) =
      session.broadcast([&] { return std::pair(session.clock().random(), options_.root_path); });
  options_.session.waits_for_progress = true;
}

Drainer::~Drainer() {
  if (::getpid() == process_) {
    request_stop();
    thread_.reset();
    return;
  }
  // A forked child has a copy of the object, and no thread.
  static_cast<void>(thread_.release());   // NOLINT(bugprone-unused-return-value)
  static_cast<void>(changed_.release());  // NOLINT(bugprone-unused-return-value)
}

void Drainer::request_stop() {
  const std::scoped_lock lock(mutex_);
  is_stopped_ = true;  // so join() leaves `thread_` as it is from now on
  changed_->notify_all();
}

bool Drainer::stop() {
  if (::getpid() != process_) return true;
  request_stop();
  return !thread_ || thread_->ends_within(limits::kDrainStopPatience);
}

void Drainer::require_responsive() {
  const std::scoped_lock lock(mutex_);
  const Clock::Duration now = options_.session.clock->now();
  if (left_ == joined_ || now - polled_at_ < options_.session.timeout + (2 * limits::kGrace))
    return;
  const auto seconds = (now - std::exchange(polled_at_, now)) / std::chrono::seconds(1);
  fail(
      {.code = ErrorCode::TimedOut, .path = options_.root_path},
      "the latest steps are only in the local tier, as a call to the file system has not returned ",
      "for ", seconds, " s; check the mount of ", options_.root_path);
}

History Drainer::root_history() const {
  const std::scoped_lock lock(mutex_);
  return root_history_;
}

void Drainer::publish_root() {
  History history = writer_.recorded_history();
  queue_.note_root(history, writer_.notes());
  const std::scoped_lock lock(mutex_);
  root_history_ = std::move(history);
}

// ---- Within the manager's calls ----

void Drainer::begin(Session& session) {
  const auto [drain, warnings] = session.broadcast([&] {
    // Rank 0 joins even if this round fails. A rank that misses it is told again by the next.
    const std::optional<std::int64_t> number = queue_.begin_or_continue();
    if (number) join(*number);
    return std::pair(number, queue_.take_warnings());
  });
  if (drain) join(*drain);
  session.warn(warnings);
}

void Drainer::join(std::int64_t drain) {
  const std::scoped_lock lock(mutex_);
  if (is_stopped_) fail(ErrorCode::Usage, "the manager is closed");
  if (drain <= joined_) return;
  ended_ = drain - 1;
  ended_at_ = options_.session.clock->now();
  if (left_ == joined_) polled_at_ = ended_at_;
  joined_ = drain;
  changed_->notify_all();
  if (thread_) return;
  thread_ = Threads::current().make_thread_set();
  thread_->start([this] {
    try {
      serve();
    } catch (...) {  // only as the process ends
      const std::scoped_lock ending(mutex_);
      is_stopped_ = true;
    }
  });
}

void Drainer::use_root(Session& session, const std::function<void(Store&, RunWriter&)>& work) {
  session.enter("waiting for the drain");
  // A drain has deadlines of its own.
  const auto await = [&](const std::function<bool()>& is_done) {
    session.wait_until([&] {
      session.note_progress();
      require_responsive();
      const std::scoped_lock lock(mutex_);
      return is_stopped_ || is_done();
    });
  };
  session.warn(session.broadcast([&] {
    await([&] { return left_ == joined_; });
    return queue_.take_warnings();
  }));
  {
    const std::scoped_lock lock(mutex_);
    ended_ = joined_;
    ended_at_ = session.clock().now();
  }
  await([&] { return left_ == joined_; });
  work(*options_.open_root(""), writer_);
  publish_root();
}

void Drainer::scan(Session& session, std::optional<std::int64_t> focus) {
  use_root(session, [&](Store& root, RunWriter& writer) {
    writer.scan(session, root, focus);
    writer.accept_history();
    const History history = writer.recorded_history();
    run_id_ = claim_local_tier(session, {.root = &root,
                                         .local = options_.open_local("").get(),
                                         .root_path = options_.root_path,
                                         .tag = tag_,
                                         .history = &history,
                                         .notes = &writer.notes(),
                                         .owns_root = writer.is_owner()});
  });
}

// ---- On the thread ----

void Drainer::serve() {
  options_.on_thread_start();
  std::unique_lock lock(mutex_);
  while (!is_stopped_) {
    if (left_ == joined_) {
      changed_->wait(lock, std::nullopt);
      continue;
    }
    const std::int64_t drain = joined_;
    lock.unlock();
    run_drain(drain);
    lock.lock();
    left_ = drain;
  }
}

/// A rank whose session has failed in its last round does not know that the drain is over, and
/// waits for another attempt. So once rank 0 is known to have ended a drain, the thread gets
/// limits::kGrace to leave it in the usual way, and is then made to.
void Drainer::require_wanted(std::int64_t drain) {
  const std::scoped_lock lock(mutex_);
  polled_at_ = options_.session.clock->now();
  if (is_stopped_ || (drain <= ended_ && polled_at_ - ended_at_ >= limits::kGrace)) {
    fail(ErrorCode::Usage, "the manager was closed before the drain had ended");
  }
}

void Drainer::run_drain(std::int64_t drain) {
  const PollScope scope([&] { require_wanted(drain); });
  Backoff backoff(*options_.session.clock);
  for (int number = 0; !attempt(drain, number); ++number) {
    try {
      backoff.pause();
      require_wanted(drain);
    } catch (const Error& error) {
      if (group_->rank() == 0) queue_.note_failure(error, /*ends=*/true);
      return;
    }
  }
}

bool Drainer::attempt(std::int64_t drain, int number) {
  Channel channel(*group_, concat("drain/", drain, "/", number));
  SessionOptions options = options_.session;
  options.interrupt = [&] { require_wanted(drain); };
  Session session(channel,
                  {.verb = "copy a step to",
                   .typed_path = options_.root_path,
                   .resolved_path = options_.root_path},
                  options);
  bool has_met = false;
  bool is_over = false;
  const auto next_task = [&] {
    std::optional<DrainTask> task = queue_.next();
    is_over = !task;
    return task;
  };
  try {
    session.run([&] {
      has_met = true;
      while (const std::optional<DrainTask> task = session.broadcast(next_task)) {
        perform(session, *task);
        if (session.rank() != 0) continue;
        queue_.note_success();
        queue_.warn(session.take_warnings());
      }
      is_over = true;
    });
  } catch (const Error& error) {
    if (is_over) return true;
    // Ranks that cannot even meet have no way to agree on the end, so each leaves by itself.
    if (session.rank() == 0) queue_.note_failure(error, /*ends=*/!has_met);
    return !has_met;
  }
  return true;
}

void Drainer::check_root(Session& session, Store& root, std::optional<std::int64_t> focus) {
  {
    const StoreScope scope(session, root);
    session.enter("finding the run");
    session.broadcast([&] {
      require_run_mark(root, run_id_);
      return true;
    });
  }
  writer_.accept_saves(queue_.take_local_saves());
  writer_.scan(session, root, focus);
}

void Drainer::perform(Session& session, const DrainTask& task) {
  const std::shared_ptr<Store> root = options_.open_root("");
  check_root(session, *root, task.save ? std::optional(task.save->step) : std::nullopt);
  // Retention in the root goes by metrics, so those come before the step. A rollback comes after
  // it: until then, the steps that it abandons are better than none.
  std::vector<std::string> rollbacks;
  std::vector<std::string> others;
  for (const Note& note : parse_notes(task.notes)) {
    (note.kind == Note::Kind::Rollback ? rollbacks : others).push_back(note.name());
  }
  if (!others.empty()) writer_.adopt_notes(session, *root, others);
  if (task.save) copy_step(session, *root, task);
  if (!rollbacks.empty()) writer_.adopt_notes(session, *root, rollbacks);
  publish_root();
}

void Drainer::copy_step(Session& session, Store& root, const DrainTask& task) {
  const DrainTask::Save& save = task.save.value();  // NOLINT(bugprone-unchecked-optional-access)
  // Another manager on the same local tier may have drained it. One that was killed over it may
  // have left the commit unfinished, so only a step with its .metadata counts.
  const bool is_there = session.broadcast([&] {
    const History history = writer_.recorded_history();
    const Step* step = history.find(save.step);
    return step != nullptr && step->kind == Step::Kind::Managed && step->record.id == save.id &&
           step->record.has_dcp_index;
  });
  if (is_there) return;
  const std::string name = step_name(StepStyle::Native, save.step);
  const std::shared_ptr<Store> local = options_.open_local(name);
  const std::shared_ptr<Store> target = options_.open_root(name);
  session.keep_alive(target);
  try {
    const LocatedCheckpoint source = LocatedCheckpoint::find(session, *local, save.id);
    const auto copy = [&](const StepStamp& stamp) {
      return copy_checkpoint(session, source, *target, stamp,
                             {.memory = options_.memory, .attempt = task.attempt});
    };
    writer_.save(session, root, save.step,
                 {.write_and_commit = copy,
                  .metric = save.metric,
                  .has_stable_files = source.manifest.stable_arrays > 0,
                  .drained_from = DrainOrigin{.id = save.id, .tag = tag_}});
  } catch (const Error& error) {
    if (kind_of(error.code()) != ErrorKind::Damaged || !is_replaced(*local, save.id)) throw;
    fail(ErrorCode::StepDeleted, "step ", save.step, " was saved again while it was being drained");
  }
}

}  // namespace shardkeep
