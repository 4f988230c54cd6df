// An exchange has two parts. Rank 0 routes each rank's orders to the ranks that are to serve them,
// and the bytes then travel directly between those ranks, while the next are being read.
#include "transfer/peer_exchange.h"

#include <algorithm>
#include <cstring>

#include "base/task_queue.h"

namespace shardkeep {
namespace {

/// The ranges that travel as one transfer.
using TransferRanges = std::vector<FileRange>;
/// The transfers between this rank and each of some peers.
using Orders = std::vector<std::pair<int, std::vector<TransferRanges>>>;

std::int64_t bytes_in(const TransferRanges& ranges) {
  std::int64_t bytes = 0;
  for (const FileRange& range : ranges) bytes += range.bytes;
  return bytes;
}

/// Packs the reads that each server is asked for into transfers, keeping their order.
Orders pack_orders(const PeerReads& wanted) {
  Orders orders;
  for (const auto& [server, reads] : wanted.by_server) {
    auto& transfers = orders.emplace_back(server, std::vector<TransferRanges>{}).second;
    std::int64_t room = 0;
    for (const Read* read : reads) {
      if (transfers.empty() || read->range.bytes > room) {
        transfers.emplace_back();
        room = wanted.transfer_bytes;
      }
      transfers.back().push_back(read->range);
      room -= read->range.bytes;
    }
  }
  return orders;
}

/// Collective. Takes this rank's orders by server, and returns those that it has to serve, by
/// client. Returns nothing if no rank wants anything of another.
std::optional<Orders> route_orders(Session& session, const Orders& orders) {
  return session.gather_scatter(orders, [](std::vector<Orders> all) {
    std::vector<std::optional<Orders>> to_serve(all.size());
    if (std::ranges::all_of(all, &Orders::empty)) return to_serve;
    std::vector<Orders> by_server(all.size());
    for (int rank = 0; rank < std::ssize(all); ++rank) {
      for (auto& [server, transfers] : all[rank]) {
        by_server.at(server).emplace_back(rank, std::move(transfers));
      }
    }
    std::ranges::move(by_server, to_serve.begin());
    return to_serve;
  });
}

/// Reads the ranges of one transfer, back to back, to `out`.
void read_for_peer(RangeReader& files, const TransferRanges& ranges, bool sends_zeros_on_failure,
                   std::byte* out) {
  for (const FileRange& range : ranges) {
    try {
      files.read(range, out);
    } catch (const Error&) {
      if (!sends_zeros_on_failure) throw;
      std::memset(out, 0, range.bytes);
    }
    out += range.bytes;
  }
}

/// Delivers the reads of one transfer, whose bytes lie back to back in `inbox`.
void deliver_from_peer(const PeerReads& wanted, std::span<const Read* const> reads, Bytes inbox) {
  std::int64_t offset = 0;
  for (const Read* read : reads) {
    Bytes bytes = inbox.subspan(offset, read->range.bytes);
    if (read->in_place != nullptr) {
      std::memcpy(read->in_place, bytes.data(), bytes.size());
      bytes = {read->in_place, bytes.size()};
    }
    wanted.deliver(*read, bytes);
    offset += read->range.bytes;
  }
}

/// One transfer as its sender or its receiver sees it.
struct Turn {
  /// All ranks make their transfers in the order of this: how many came before it between the two
  /// ranks, and how far the receiver is above the sender. So both ends of the first unfinished
  /// transfer are at work on it, and no cycle of waits can form.
  std::pair<std::size_t, int> order;
  Link::Ticket ticket;
  const TransferRanges* ranges;
};

/// The transfers of `orders`, in the order in which they are to be made.
std::vector<Turn> list_turns(Session& session, const Orders& orders, bool are_sent) {
  std::vector<Turn> turns;
  for (const auto& [peer, transfers] : orders) {
    const int above = are_sent ? peer - session.rank() : session.rank() - peer;
    for (std::size_t i = 0; i < transfers.size(); ++i) {
      turns.push_back(
          {.order = {i, (above + session.size()) % session.size()},
           .ticket = are_sent ? session.link().next_to(peer) : session.link().next_from(peer),
           .ranges = &transfers[i]});
    }
  }
  std::ranges::sort(turns, {}, [](const Turn& turn) { return turn.order; });
  return turns;
}

}  // namespace

void exchange_with_peers(Session& session, const RangeReader& files, const PeerReads& reads) {
  const Orders placed = pack_orders(reads);
  const std::optional<Orders> received = route_orders(session, placed);
  if (!received || (received->empty() && placed.empty())) return;
  Link& link = session.link();
  const std::vector<Turn> sends = list_turns(session, *received, /*are_sent=*/true);
  const std::vector<Turn> receives = list_turns(session, placed, /*are_sent=*/false);

  std::vector<RangeReader> readers;
  readers.reserve(limits::kServingThreads);
  while (readers.size() < limits::kServingThreads) readers.push_back(files.another());
  std::vector<std::shared_ptr<Buffer>> outboxes(limits::kServingThreads);
  std::shared_ptr<Buffer> inbox;
  std::map<int, std::size_t> delivered;  // by server

  enum Pool : std::uint8_t { Senders, Receiver };
  TaskQueue queue({limits::kServingThreads, 1});
  queue.add(Senders, sends.size(), [&](const TaskQueue::Context& on) {
    const auto& [order, ticket, ranges] = sends[on.task];
    std::shared_ptr<Buffer>& outbox = outboxes[on.thread];
    ensure_capacity(outbox, bytes_in(*ranges) + kSealBytes);
    const Link::Transfer send{
        .ticket = ticket, .buffer = outbox, .bytes = bytes_in(*ranges) + kSealBytes};
    read_for_peer(readers[on.thread], *ranges, reads.sends_zeros_on_failure, outbox->data());
    seal(send.data());
    link.exchange({&send, 1}, {}, PollScope::poll);
    session.note_progress();
  });
  queue.add(Receiver, receives.size(), [&](const TaskQueue::Context& on) {
    const auto& [order, ticket, ranges] = receives[on.task];
    ensure_capacity(inbox, bytes_in(*ranges) + kSealBytes);
    const Link::Transfer receive{
        .ticket = ticket, .buffer = inbox, .bytes = bytes_in(*ranges) + kSealBytes};
    link.exchange({}, {&receive, 1}, PollScope::poll);
    session.note_progress();
    const std::span all_reads(reads.by_server.at(ticket.peer));
    std::size_t& done = delivered[ticket.peer];
    deliver_from_peer(reads, all_reads.subspan(done, ranges->size()), unseal(receive));
    done += ranges->size();
  });
  queue.wait(queue.mark(), session.poll());
}

}  // namespace shardkeep
