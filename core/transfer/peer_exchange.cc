// An exchange has two parts. Rank 0 routes each rank's orders to the ranks that are to serve them,
// and the bytes then travel directly between those ranks, as a pairwise all-to-all.
#include "transfer/peer_exchange.h"

#include <algorithm>
#include <cstring>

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
void deliver_from_peer(const PeerReads& wanted, std::span<const Read* const> reads,
                       const Buffer& inbox) {
  std::int64_t offset = 0;
  for (const Read* read : reads) {
    Bytes bytes = inbox.slice(offset, read->range.bytes);
    if (read->in_place != nullptr) {
      std::memcpy(read->in_place, bytes.data(), bytes.size());
      bytes = {read->in_place, bytes.size()};
    }
    wanted.deliver(*read, bytes);
    offset += read->range.bytes;
  }
}

}  // namespace

void exchange_with_peers(Session& session, RangeReader& files, const PeerReads& reads) {
  const Orders placed = pack_orders(reads);
  const std::optional<Orders> received = route_orders(session, placed);
  if (!received) return;
  Link& link = session.link();
  std::map<int, std::vector<TransferRanges>> to_receive(placed.begin(), placed.end());
  std::map<int, std::vector<TransferRanges>> to_send(received->begin(), received->end());
  std::shared_ptr<Buffer> outbox;
  std::shared_ptr<Buffer> inbox;
  // In turn d, every rank serves the rank d above it and receives from the rank d below. So a rank
  // waits only for a peer in the same or an earlier turn, and no cycle of waits can form.
  for (int turn = 1; turn < session.size(); ++turn) {
    const int client = (session.rank() + turn) % session.size();
    const int server = (session.rank() + session.size() - turn) % session.size();
    const std::vector<TransferRanges>& outgoing = to_send[client];
    const std::vector<TransferRanges>& incoming = to_receive[server];
    std::size_t delivered = 0;
    for (std::size_t i = 0; i < std::max(outgoing.size(), incoming.size()); ++i) {
      session.poll()();
      std::optional<Link::Transfer> send;
      std::optional<Link::Transfer> receive;
      if (i < outgoing.size()) {
        ensure_capacity(outbox, bytes_in(outgoing[i]));
        read_for_peer(files, outgoing[i], reads.sends_zeros_on_failure, outbox->data());
        send = {.peer = client, .buffer = outbox, .bytes = bytes_in(outgoing[i])};
      }
      if (i < incoming.size()) {
        ensure_capacity(inbox, bytes_in(incoming[i]));
        receive = {.peer = server, .buffer = inbox, .bytes = bytes_in(incoming[i])};
      }
      link.exchange(send, receive, session.poll());
      session.note_progress();
      if (!receive) continue;
      const std::span all_reads(reads.by_server.at(server));
      deliver_from_peer(reads, all_reads.subspan(delivered, incoming[i].size()), *inbox);
      delivered += incoming[i].size();
    }
  }
}

}  // namespace shardkeep
