// Plans each batch, and has the two pools read, send and receive it.
#include "transfer/read_pipeline.h"

#include <algorithm>
#include <cstring>

namespace shardkeep {
namespace {

enum PipelinePool : std::uint8_t { Readers, Receivers };

const DType& dtype_of(const Read::Span& span) { return *span.source.placement->elements.dtype; }

/// Writes a message that is not a whole range to `out`. `bytes` are those of the read.
void pack_message(const MessageLayout& layout, const Read& read, Bytes bytes, std::byte* out) {
  for (const auto& part : layout.parts) {
    const Read::Span& span = *part.span;
    const std::byte* stored = bytes.data() + read.offset_of(span);
    if (part.box) {
      unpack(stored, {span.source.box, &dtype_of(span), span.begin, span.end},
             View::packed(*part.box, dtype_of(span), out + part.offset));
    } else {
      std::memcpy(out + part.offset, stored, span.end - span.begin);
    }
  }
}

}  // namespace

/// One read that this rank makes, or receives a part of.
struct ReadPipeline::Step {
  Read read;
  /// For a read that it makes, each recipient's position in Batch::lists, in ascending order, and
  /// its ticket. For one that it receives, its own position there and the one ticket.
  std::vector<std::pair<std::size_t, Link::Ticket>> transfers = {};
};

/// The plan of one call of start().
struct ReadPipeline::Batch {
  std::vector<WantList> lists;
  std::vector<Step> to_read;
  std::vector<Step> to_receive;
  /// The bytes of tensors that are filled for each byte of the steps' ranges.
  double yield = 0;
};

ReadPipeline::ReadPipeline(Session& session, Store& store, const Manifest& manifest,
                           const ReadTeam& team, std::int64_t memory, Handlers handlers)
    : session_(&session),
      store_(&store),
      manifest_(&manifest),
      team_(&team),
      link_(team.is_alone() ? nullptr : &session.link()),
      sizes_(team.is_alone() ? read_sizes(store, memory) : team.sizes()),
      handlers_(std::move(handlers)),
      readers_(reader_threads(store, memory, /*is_shared=*/!team.is_alone())),
      receivers_(team.is_alone() ? 0 : receiver_threads(store, memory)),
      start_(session.clock().now()),
      queue_({static_cast<int>(readers_.size()), static_cast<int>(receivers_.size())}) {
  for (ThreadState& thread : readers_) {
    thread.files = std::make_unique<RangeReader>(store, manifest, team.shares_page_cache());
  }
  session.explain_delays([this] { return stall_reason(); });
}

ReadPipeline::~ReadPipeline() {
  session_->explain_delays([store = store_] { return store->stall_reason(); });
}

void ReadPipeline::start(const std::vector<CopyRequest>& copies) {
  const std::shared_ptr<const Batch> batch = plan(copies);
  const auto count = [this, yield = batch->yield](const Step& step) {
    session_->note_progress();
    session_->progress().advance(
        static_cast<std::int64_t>(yield * static_cast<double>(step.read.range.bytes)));
  };
  queue_.add(Readers, batch->to_read.size(), [this, batch, count](const TaskQueue::Context& on) {
    read(*batch, batch->to_read[on.task], readers_[on.thread]);
    count(batch->to_read[on.task]);
  });
  queue_.add(Receivers, batch->to_receive.size(),
             [this, batch, count](const TaskQueue::Context& on) {
               receive(*batch, batch->to_receive[on.task], receivers_[on.thread]);
               count(batch->to_receive[on.task]);
             });
}

void ReadPipeline::finish() {
  queue_.wait(queue_.mark(), session_->poll());
  session_->count(read_bytes_.exchange(0), start_);
  session_->count_shared(received_bytes_.exchange(0));
}

std::shared_ptr<ReadPipeline::Batch> ReadPipeline::plan(
    const std::vector<CopyRequest>& copies) const {
  auto batch = std::make_shared<Batch>();
  if (team_->is_alone()) {
    for (Read& read : plan_reads(copies, manifest_->block_bytes, sizes_)) {
      batch->to_read.push_back({.read = std::move(read)});
    }
  } else {
    plan_with_team(copies, *batch);
  }
  std::int64_t moved = 1;
  for (const Step& step : batch->to_read) moved += step.read.range.bytes;
  for (const Step& step : batch->to_receive) moved += step.read.range.bytes;
  batch->yield = static_cast<double>(bytes_filled_by(copies)) / static_cast<double>(moved);
  return batch;
}

void ReadPipeline::plan_with_team(const std::vector<CopyRequest>& copies, Batch& batch) const {
  const int self = team_->position();
  std::size_t own_list = 0;
  for (const auto& [members, text] : team_->all_gather(wire::encode(wants_of(copies)))) {
    if (has_member(members, self)) own_list = batch.lists.size();
    batch.lists.push_back({.members = members, .wants = wire::decode<std::vector<Want>>(text)});
  }
  const std::vector<int>& ranks = team_->members();
  for (auto& [read, wanters, reader] :
       plan_shared_reads(copies, self, batch.lists, manifest_->block_bytes, sizes_)) {
    Step& step = (reader == self ? batch.to_read : batch.to_receive).emplace_back();
    step.read = std::move(read);
    if (reader != self) {
      step.transfers.emplace_back(own_list, link_->next_from(ranks[reader]));
      continue;
    }
    for (std::size_t list = 0; list < batch.lists.size(); ++list) {
      for (int member = 0; member < std::ssize(ranks); ++member) {
        if (member == self || !has_member(wanters & batch.lists[list].members, member)) continue;
        step.transfers.emplace_back(list, link_->next_to(ranks[member]));
      }
    }
  }
}

void ReadPipeline::read(const Batch& batch, const Step& step, ThreadState& thread) {
  const Read& read = step.read;
  std::byte* out = read.in_place;
  if (out == nullptr) {
    ensure_capacity(thread.buffer, read.range.bytes + kSealBytes);
    out = thread.buffer->data();
  }
  Bytes bytes(out, read.range.bytes);
  if (read.in_place == nullptr && step.transfers.empty()) {
    bytes = thread.files->read_or_lend(read.range, out);
  } else {
    thread.files->read(read.range, out);
  }
  read_bytes_ += read.range.bytes;
  // This verifies the bytes, so that none goes to another member unless it is right.
  handlers_.deliver(read, bytes);
  if (!step.transfers.empty()) send(batch, step, thread);
}

/// Sends the members what they want of the read in the thread's buffer. Messages that have to be
/// packed go out as many at a time as fit in the outbox.
void ReadPipeline::send(const Batch& batch, const Step& step, ThreadState& thread) {
  const std::int64_t range_bytes = step.read.range.bytes;
  std::vector<Link::Transfer> sends;
  std::int64_t packed_bytes = 0;
  bool is_range_sealed = false;
  const auto make_message = [&](const std::vector<Want>& wants) -> Link::Transfer {
    const MessageLayout layout = MessageLayout::of(step.read, wants);
    Link::Transfer message{
        .ticket = {}, .buffer = thread.buffer, .bytes = layout.bytes + kSealBytes};
    if (layout.is_whole_range) {
      if (!std::exchange(is_range_sealed, true)) seal(message.data());
      return message;
    }
    if (packed_bytes == 0) ensure_capacity(thread.outbox, range_bytes + kSealBytes);
    if (packed_bytes + message.bytes > thread.outbox->size()) {
      link_->exchange(std::exchange(sends, {}), {}, PollScope::poll);
      packed_bytes = 0;
    }
    message.buffer = thread.outbox;
    message.offset = packed_bytes;
    packed_bytes += message.bytes;
    pack_message(layout, step.read, thread.buffer->slice(0, range_bytes), message.data().data());
    seal(message.data());
    return message;
  };
  Link::Transfer message;
  std::optional<std::size_t> last_list;
  for (const auto& [list, ticket] : step.transfers) {
    if (std::exchange(last_list, list) != list) message = make_message(batch.lists[list].wants);
    message.ticket = ticket;
    sends.push_back(message);
  }
  link_->exchange(sends, {}, PollScope::poll);
}

void ReadPipeline::receive(const Batch& batch, const Step& step, ThreadState& thread) {
  const auto& [list, ticket] = step.transfers.front();
  const MessageLayout layout = MessageLayout::of(step.read, batch.lists[list].wants);
  ensure_capacity(thread.buffer, layout.bytes + kSealBytes);
  const Link::Transfer message{
      .ticket = ticket, .buffer = thread.buffer, .bytes = layout.bytes + kSealBytes};
  thread.awaited_since = session_->clock().now();
  thread.awaited_rank = ticket.peer;
  link_->exchange({}, {&message, 1}, PollScope::poll);
  thread.awaited_rank = kNone;
  const Bytes bytes = unseal(message);
  received_bytes_ += layout.bytes;
  for (const auto& part : layout.parts) {
    const Read::Span& span = *part.span;
    if (!part.box) {
      handlers_.scatter(span, bytes.subspan(part.offset, span.end - span.begin));
      continue;
    }
    const View sent = View::packed(*part.box, dtype_of(span), thread.buffer->data() + part.offset);
    for (const View* target : span.targets) {
      if (const auto common = intersect(sent.box, target->box)) copy_box(sent, *target, *common);
    }
  }
}

/// What the storage is waiting for, or else the member whose data has been awaited the longest.
std::string ReadPipeline::stall_reason() const {
  std::string reason = store_->stall_reason();
  if (!reason.empty()) return reason;
  Clock::Duration earliest = session_->clock().now() - limits::kSlowRequest;
  for (const ThreadState& thread : receivers_) {
    const int rank = thread.awaited_rank;
    if (rank == kNone || thread.awaited_since.load() > earliest) continue;
    earliest = thread.awaited_since;
    reason = concat("waiting for data from rank ", rank);
  }
  return reason;
}

}  // namespace shardkeep
