// Reads one batch of a load after another without a pause, alone or as the member of a team.
//
// One pool of threads reads from the storage, and sends other members what they want of it. A
// second pool receives. Both take their work in the one order that the whole team has. So all who
// have a part in the first unfinished read are at work on it, and no cycle of waits can form.
#pragma once

#include <atomic>
#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <vector>

#include "base/task_queue.h"
#include "transfer/read_team.h"

namespace shardkeep {

/// Every rank must be able to open every file. The methods are for the session's own thread.
class ReadPipeline {
 public:
  /// What is to become of the bytes. Both are called from several threads at once.
  struct Handlers {
    /// Gets the unverified bytes of a read from the storage, as Fetch::deliver does.
    std::function<void(const Read&, Bytes)> deliver;
    /// Gets the bytes of a span that another member has verified.
    std::function<void(const Read::Span&, Bytes)> scatter;
  };

  /// `memory` is the budget for buffers, in bytes. The other arguments must outlive the pipeline.
  ReadPipeline(Session& session, Store& store, const Manifest& manifest, const ReadTeam& team,
               std::int64_t memory, Handlers handlers);
  ReadPipeline(const ReadPipeline&) = delete;
  ReadPipeline& operator=(const ReadPipeline&) = delete;
  ~ReadPipeline();

  /// Collective within the team. Starts the copies. Their views must last until queue() has done
  /// all the work that it has afterwards.
  void start(const std::vector<CopyRequest>& copies);
  /// Waits for all copies, and adds their bytes to the session's totals.
  void finish();

  TaskQueue& queue() { return queue_; }

 private:
  struct Step;
  struct Batch;
  /// What one thread of either pool keeps from one task to the next.
  struct ThreadState {
    std::unique_ptr<RangeReader> files = {};  // null for a receiver
    std::shared_ptr<Buffer> buffer = {};
    std::shared_ptr<Buffer> outbox = {};
    /// The rank from which it is receiving, or kNone, and since when.
    std::atomic<int> awaited_rank = kNone;
    std::atomic<Clock::Duration> awaited_since = {};
  };

  [[nodiscard]] std::shared_ptr<Batch> plan(const std::vector<CopyRequest>& copies) const;
  void plan_with_team(const std::vector<CopyRequest>& copies, Batch& batch) const;
  void read(const Batch& batch, const Step& step, ThreadState& thread);
  void send(const Batch& batch, const Step& step, ThreadState& thread);
  void receive(const Batch& batch, const Step& step, ThreadState& thread);
  [[nodiscard]] std::string stall_reason() const;

  Session* session_;
  Store* store_;
  const Manifest* manifest_;
  const ReadTeam* team_;
  Link* link_;  // null for a rank that is alone
  ReadSizes sizes_;
  Handlers handlers_;
  std::deque<ThreadState> readers_;
  std::deque<ThreadState> receivers_;
  Clock::Duration start_;
  std::atomic<std::int64_t> read_bytes_ = 0;
  std::atomic<std::int64_t> received_bytes_ = 0;
  TaskQueue queue_;  // last, so that its threads end before the rest goes
};

}  // namespace shardkeep
