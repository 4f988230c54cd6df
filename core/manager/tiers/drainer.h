// Copies steps from the local tier to the root, on a thread of each rank, while training goes on.
//
// A drain is a series of tasks, which rank 0 takes from its DrainQueue. It begins within one of the
// manager's own calls, where rank 0 tells all ranks its number, and ends when the queue is empty.
// Each attempt has a session and a channel of its own, so a failed one leaves nothing behind that
// could confuse the next.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "base/threads.h"
#include "manager/run_writer.h"
#include "manager/tiers/drain_queue.h"

namespace shardkeep {

/// Opens a directory of a tier by its name, or the tier itself for "". It makes no request.
using StoreOpener = std::function<std::shared_ptr<Store>(const std::string& name)>;

struct DrainerOptions {
  StoreOpener open_root;
  StoreOpener open_local;
  /// The root's path as rank 0 has it.
  std::string root_path;
  Retention retention;
  Ranking ranking;
  SessionOptions session;
  std::int64_t memory;
  /// Called on the drain's thread as it starts.
  std::function<void()> on_thread_start;
};

/// The root's side of a manager with a local tier. The methods that take a session are collective,
/// and are for the manager's calls.
class Drainer {
 public:
  /// `group` has the session's ranks, and must outlive this object.
  Drainer(Session& session, Group& group, DrainerOptions options);
  Drainer(const Drainer&) = delete;
  Drainer& operator=(const Drainer&) = delete;
  ~Drainer();

  [[nodiscard]] DrainQueue& queue() { return queue_; }
  [[nodiscard]] const std::string& root_path() const { return options_.root_path; }
  /// Bytes of host memory for the buffers of a copy between the tiers.
  [[nodiscard]] std::int64_t memory() const { return options_.memory; }
  /// The root's history as this rank last saw it. Any thread may call it.
  [[nodiscard]] History root_history() const;

  /// Begins a drain if the queue has work, unless one is running. It does not wait for the root.
  void begin(Session& session);
  /// Waits until no drain is running, and then runs `work`, which may use the root's writer.
  void use_root(Session& session, const std::function<void(Store&, RunWriter&)>& work);
  /// Reads the root's history, and claims the local directories (tier_marks.h).
  void scan(Session& session, std::optional<std::int64_t> focus);

  /// Alone. Throws if this rank's thread has been stuck in a system call for the whole timeout, as
  /// on a hard NFS mount whose server is down. No deadline of the drain's own can end that.
  void require_responsive();
  /// Alone. Gives up a running drain, and ends the thread. No drain can follow. Returns false if
  /// the thread is stuck, and the destructor would then wait for it.
  bool stop();
  /// Throws unless the root is still this run's, and reads its history anew. For use_root().
  void check_root(Session& session, Store& root, std::optional<std::int64_t> focus);

 private:
  void publish_root();
  /// Tells the thread to end, without waiting for it.
  void request_stop();
  /// Has the thread take part in this drain, unless it has.
  void join(std::int64_t drain);

  // The thread's side.
  void serve();
  void run_drain(std::int64_t drain);
  /// Returns whether the drain is over.
  bool attempt(std::int64_t drain, int number);
  void perform(Session& session, const DrainTask& task);
  void copy_step(Session& session, Store& root, const DrainTask& task);
  /// Throws if the thread should leave this drain.
  void require_wanted(std::int64_t drain);

  Group* group_;
  DrainerOptions options_;
  int process_;
  /// See tier_marks.h.
  std::uint64_t tag_ = 0;
  std::string run_id_;
  DrainQueue queue_;
  /// Used by the thread during a drain, and otherwise by the manager's calls.
  RunWriter writer_;

  mutable std::mutex mutex_;
  std::unique_ptr<Condition> changed_;
  History root_history_;
  /// The last drain that this rank has been told of, and the last that its thread has left.
  std::int64_t joined_ = 0;
  std::int64_t left_ = 0;
  /// The last drain that rank 0 is known to have ended, and when this rank learnt that.
  std::int64_t ended_ = 0;
  Clock::Duration ended_at_{0};
  /// When the thread last checked whether to go on, which it does within every wait.
  Clock::Duration polled_at_{0};
  bool is_stopped_ = false;
  std::unique_ptr<ThreadSet> thread_;  // from the first drain on
};

}  // namespace shardkeep
