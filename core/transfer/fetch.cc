#include "transfer/fetch.h"

#include <algorithm>
#include <map>

#include "formats/file_kind.h"

namespace shardkeep {
namespace {

/// Ranges that travel as one transfer.
using Parcel = std::vector<FileRange>;
/// Parcels by peer.
using Orders = std::vector<std::pair<int, std::vector<Parcel>>>;

/// A remote store's client has a buffer of its own for each request, and so may a disk.
std::int64_t bytes_per_thread(const Store& store, std::int64_t memory) {
  const std::int64_t request = read_sizes(store, memory).request;
  return request + (store.traits().is_remote ? request : limits::kHugePageBytes);
}

int reader_threads(const Store& store, std::int64_t memory) {
  const Store::Traits traits = store.traits();
  // More than the cores, as most of them wait.
  int most = std::clamp(2 * usable_threads(), limits::kDiskReads, limits::kThreads);
  if (traits.is_remote) most = limits::kRemoteRequests;
  if (traits.is_memory) most = usable_threads();
  return static_cast<int>(
      std::clamp<std::int64_t>(memory / 2 / bytes_per_thread(store, memory), 1, most));
}

std::int64_t parcel_limit(std::int64_t memory) {
  return std::clamp(memory / 8, limits::kReadBytes, limits::kTransferBytes);
}

std::int64_t bytes_in(const Parcel& parcel) {
  std::int64_t bytes = 0;
  for (const FileRange& range : parcel) bytes += range.bytes;
  return bytes;
}

void reserve(std::shared_ptr<Buffer>& buffer, std::int64_t bytes) {
  if (buffer && buffer->size() >= bytes) return;
  buffer.reset();
  buffer = std::make_shared<Buffer>(std::max(bytes, limits::kReadBytes));
}

void perform(const Fetch& request, const Read& read, const std::function<void()>& work) {
  try {
    work();
  } catch (const Error& error) {
    if (!request.tolerate) throw;
    request.tolerate(read, error);
  }
}

/// One thread's way to the files. It keeps the last one open, as ranges come in file order.
class RangeReader {
 public:
  RangeReader(Store& store, const Manifest& manifest, bool is_shared_read)
      : store_(&store), manifest_(&manifest), is_shared_read_(is_shared_read) {}

  void read(const FileRange& range, std::byte* out) {
    try {
      if (range.file != open_number_) open(range.file);
      file_->read(range.offset, {out, static_cast<std::size_t>(range.bytes)});
    } catch (const Error& error) {
      fail_in_file(error, *store_, *manifest_, range.file);
    }
  }

 private:
  void open(int number) {
    open_number_ = kNone;
    file_ = store_->open(manifest_->file_name(number));
    require_size(*file_, *manifest_, number);
    if (is_shared_read_) file_->expect_shared_reads();
    open_number_ = number;
  }

  Store* store_;
  const Manifest* manifest_;
  bool is_shared_read_;
  std::unique_ptr<FileReader> file_;
  int open_number_ = kNone;
};

/// Tells each rank who wants what from it. Nothing if no rank wants anything of another.
std::optional<Orders> place_orders(Session& session, const Orders& orders) {
  return session.gather_scatter(orders, [](std::vector<Orders> all) {
    std::vector<std::optional<Orders>> to_serve(all.size());
    if (std::ranges::all_of(all, &Orders::empty)) return to_serve;
    std::vector<Orders> by_server(all.size());
    for (int rank = 0; rank < std::ssize(all); ++rank) {
      for (auto& [server, parcels] : all[rank]) {
        by_server.at(server).emplace_back(rank, std::move(parcels));
      }
    }
    std::ranges::move(by_server, to_serve.begin());
    return to_serve;
  });
}

class PeerExchange {
 public:
  PeerExchange(Session& session, Store& store, const Manifest& manifest, const Fetch& request)
      : session_(&session), reader_(store, manifest, request.is_shared_read), request_(&request) {}

  void want(int server, const Read& read, std::int64_t limit) {
    auto& parcels = wanted_[server];
    if (parcels.empty() || parcels.back().bytes + read.range.bytes > limit) parcels.emplace_back();
    parcels.back().reads.push_back(&read);
    parcels.back().bytes += read.range.bytes;
  }

  // In turn d, every rank serves the rank d above it and receives from the rank d below. So a
  // rank waits only for a peer in the same or an earlier turn, and no cycle of waits can form.
  void run() {
    const std::optional<Orders> orders = place_orders(*session_, own_orders());
    if (!orders) return;
    Link& link = session_->link();
    std::map<int, std::vector<Parcel>> to_serve(orders->begin(), orders->end());
    const int ranks = session_->size();
    for (int turn = 1; turn < ranks; ++turn) {
      const int client = (session_->rank() + turn) % ranks;
      const int server = (session_->rank() + ranks - turn) % ranks;
      const std::vector<Parcel>& outgoing = to_serve[client];
      const std::vector<Expected>& incoming = wanted_[server];
      for (std::size_t i = 0; i < std::max(outgoing.size(), incoming.size()); ++i) {
        session_->poll()();
        std::optional<Link::Transfer> send;
        std::optional<Link::Transfer> receive;
        if (i < outgoing.size()) {
          const std::int64_t bytes = fill_outbox(outgoing[i]);
          send = {client, outbox_, bytes};
        }
        if (i < incoming.size()) {
          reserve(inbox_, incoming[i].bytes);
          receive = {server, inbox_, incoming[i].bytes};
        }
        link.exchange(send, receive, session_->poll());
        session_->note_progress();
        if (receive) empty_inbox(incoming[i]);
      }
    }
  }

 private:
  struct Expected {
    std::vector<const Read*> reads;
    std::int64_t bytes = 0;
  };

  [[nodiscard]] Orders own_orders() const {
    Orders orders;
    for (const auto& [server, expected] : wanted_) {
      std::vector<Parcel>& parcels = orders.emplace_back(server, std::vector<Parcel>{}).second;
      for (const Expected& one : expected) {
        Parcel& parcel = parcels.emplace_back();
        for (const Read* read : one.reads) parcel.push_back(read->range);
      }
    }
    return orders;
  }

  std::int64_t fill_outbox(const Parcel& parcel) {
    reserve(outbox_, bytes_in(parcel));
    std::int64_t filled = 0;
    for (const FileRange& range : parcel) {
      try {
        reader_.read(range, outbox_->data() + filled);
      } catch (const Error&) {
        if (!request_->tolerate) throw;
        std::memset(outbox_->data() + filled, 0, range.bytes);  // which fails the peer's check
      }
      filled += range.bytes;
    }
    return filled;
  }

  void empty_inbox(const Expected& expected) {
    std::int64_t offset = 0;
    for (const Read* read : expected.reads) {
      Bytes bytes = inbox_->slice(offset, read->range.bytes);
      if (read->in_place != nullptr) {
        std::memcpy(read->in_place, bytes.data(), bytes.size());
        bytes = {read->in_place, bytes.size()};
      }
      perform(*request_, *read, [&] { request_->deliver(*read, bytes); });
      offset += read->range.bytes;
    }
  }

  Session* session_;
  RangeReader reader_;
  const Fetch* request_;
  std::map<int, std::vector<Expected>> wanted_;
  std::shared_ptr<Buffer> outbox_;
  std::shared_ptr<Buffer> inbox_;
};

}  // namespace

ReadSizes read_sizes(const Store& store, std::int64_t memory) {
  if (store.traits().is_memory) return {.request = limits::kMemoryReadBytes};
  if (!store.traits().is_remote) return {};
  const std::int64_t request = std::clamp(memory / 4 / limits::kRemoteRequests, limits::kReadBytes,
                                          limits::kRemoteReadBytes);
  return {request, limits::kRemoteGapBytes, request / 2};
}

std::int64_t fetch_buffer_bytes(const Store& store, std::int64_t memory) {
  return (reader_threads(store, memory) * bytes_per_thread(store, memory)) +
         (2 * parcel_limit(memory));
}

void fetch(Session& session, Store& store, const Manifest& manifest, const FileLocations& locations,
           const Fetch& request, std::int64_t memory) {
  std::vector<const Read*> local;
  PeerExchange peers(session, store, manifest, request);
  for (const Read& read : request.reads) {
    const int file = read.range.file;
    const int source =
        locations.source(file, manifest.files[file].stream.rank, session.rank(), request.attempt);
    if (source == session.rank()) {
      local.push_back(&read);
    } else {
      peers.want(source, read, parcel_limit(memory));
    }
  }

  const int threads = reader_threads(store, memory);
  std::vector<std::shared_ptr<Buffer>> buffers(threads);
  std::vector<RangeReader> readers;
  readers.reserve(threads);
  for (int thread = 0; thread < threads; ++thread) {
    readers.emplace_back(store, manifest, request.is_shared_read);
  }
  Workers workers(threads, local.size(), [&](const Workers::Context& context) {
    const Read& read = *local[context.task];
    std::byte* out = read.in_place;
    if (out == nullptr) {
      reserve(buffers[context.thread], read.range.bytes);
      out = buffers[context.thread]->data();
    }
    perform(request, read, [&] {
      readers[context.thread].read(read.range, out);
      session.note_progress();
      request.deliver(read, {out, static_cast<std::size_t>(read.range.bytes)});
    });
  });
  if (locations.needs_peers()) peers.run();
  workers.wait(session.poll());
}

void require_size(FileReader& file, const Manifest& manifest, int number) {
  const std::int64_t expected = manifest.files.at(number).size;
  const bool may_be_longer = manifest.format == Format::StockDcp;
  if (file.size() == expected || (file.size() > expected && may_be_longer)) return;
  require_no_lfs_pointer(read_range(file, 0, std::min(file.size(), kFileKindBytes)));
  fail_damaged("it has ", file.size(), " bytes but was saved with ", expected,
               file.size() < expected ? ", so it is truncated" : "");
}

void fail_in_file(const Error& error, const Store& store, const Manifest& manifest, int file) {
  throw Error(
      concat(store.path_of(manifest.file_name(file)), ", which holds ",
             short_list(manifest.names_in_files({file})), ", cannot be read: ", error.what()),
      error.code());
}

}  // namespace shardkeep
