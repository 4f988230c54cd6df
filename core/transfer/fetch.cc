// Divides a memory budget among reader threads and transfers, and runs both side by side.
#include "transfer/fetch.h"

#include <algorithm>

#include "base/workers.h"
#include "transfer/peer_exchange.h"

namespace shardkeep {
namespace {

/// The memory that one reader thread takes: its own buffer, an outbox if it shares, and the buffer
/// that a remote store's client, or direct I/O on a disk, has for each request.
std::int64_t bytes_per_thread(const Store& store, std::int64_t memory, bool is_shared) {
  const std::int64_t request = (is_shared ? shared_read_sizes : read_sizes)(store, memory).request;
  return (is_shared ? 2 * request : request) +
         (store.traits().is_remote ? request : limits::kHugePageBytes);
}

/// The size of one transfer of a host's files to another host. A rank has a buffer for each thread
/// that serves, and one to receive in.
std::int64_t transfer_bytes(std::int64_t memory) {
  return std::clamp(memory / 16, limits::kReadBytes, limits::kTransferBytes);
}

/// Runs `work`, which concerns `read`. A failure goes to Fetch::tolerate, if that is set.
void run_or_tolerate(const Fetch& request, const Read& read, const std::function<void()>& work) {
  try {
    work();
  } catch (const Error& error) {
    if (!request.tolerate) throw;
    request.tolerate(read, error);
  }
}

}  // namespace

ReadSizes read_sizes(const Store& store, std::int64_t memory) {
  if (store.traits().is_memory) return {.request = limits::kMemoryReadBytes};
  if (!store.traits().is_remote) return {};
  const std::int64_t request = std::clamp(memory / 4 / limits::kRemoteRequests, limits::kReadBytes,
                                          limits::kRemoteReadBytes);
  return {.request = request, .gap = limits::kRemoteGapBytes, .in_place = request / 2};
}

ReadSizes shared_read_sizes(const Store& store, std::int64_t memory) {
  if (store.traits().is_remote) return read_sizes(store, memory / 2);
  return {.request = std::clamp(memory / 64, limits::kReadBytes, limits::kCopyBytes)};
}

int reader_threads(const Store& store, std::int64_t memory, bool is_shared) {
  const Store::Traits traits = store.traits();
  // A disk gets more threads than there are cores, as most of them wait. So does a team's link.
  int most = std::clamp(2 * usable_threads(), limits::kDiskReads, limits::kThreads);
  if (traits.is_remote) most = limits::kRemoteRequests;
  if (traits.is_memory && !is_shared) most = usable_threads();
  const std::int64_t affordable = memory / 2 / bytes_per_thread(store, memory, is_shared);
  return static_cast<int>(std::clamp<std::int64_t>(affordable, 1, most));
}

int receiver_threads(const Store& store, std::int64_t memory) {
  return std::min(limits::kReceivingThreads, reader_threads(store, memory, /*is_shared=*/true));
}

std::int64_t fetch_buffer_bytes(const Store& store, std::int64_t memory) {
  const auto for_readers = [&](bool is_shared) {
    return reader_threads(store, memory, is_shared) * bytes_per_thread(store, memory, is_shared);
  };
  return std::max(for_readers(false) + ((limits::kServingThreads + 1) * transfer_bytes(memory)),
                  for_readers(true) +
                      (receiver_threads(store, memory) * shared_read_sizes(store, memory).request));
}

void fetch(Session& session, Store& store, const Manifest& manifest, const FileLocations& locations,
           const Fetch& request, std::int64_t memory) {
  std::vector<const Read*> local;
  PeerReads remote{.transfer_bytes = transfer_bytes(memory),
                   .sends_zeros_on_failure = static_cast<bool>(request.tolerate)};
  remote.deliver = [&](const Read& read, Bytes bytes) {
    run_or_tolerate(request, read, [&] { request.deliver(read, bytes); });
  };
  for (const Read& read : request.reads) {
    const int file = read.range.file;
    const int server =
        locations.source(file, manifest.files[file].stream.rank, session.rank(), request.attempt);
    (server == session.rank() ? local : remote.by_server[server]).push_back(&read);
  }

  // Each worker has a reader and a buffer.
  const int threads = reader_threads(store, memory, /*is_shared=*/false);
  std::vector<std::shared_ptr<Buffer>> buffers(threads);
  std::vector<RangeReader> readers;
  readers.reserve(threads);
  while (std::ssize(readers) < threads) {
    readers.emplace_back(store, manifest, request.is_shared_read);
  }
  Workers workers(threads, local.size(), [&](const Workers::Context& context) {
    const Read& read = *local[context.task];
    std::byte* out = read.in_place;
    if (out == nullptr) {
      ensure_capacity(buffers[context.thread], read.range.bytes);
      out = buffers[context.thread]->data();
    }
    run_or_tolerate(request, read, [&] {
      readers[context.thread].read(read.range, out);
      session.note_progress();
      request.deliver(read, {out, static_cast<std::size_t>(read.range.bytes)});
    });
  });
  if (locations.needs_peers()) exchange_with_peers(session, readers.front(), remote);
  workers.wait(session.poll());
}

}  // namespace shardkeep
