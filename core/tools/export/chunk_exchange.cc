#include "tools/export/chunk_exchange.h"

namespace shardkeep {
namespace {

/// Sets the elements of a chunk that come from no rank, as they are zeros.
void fill_zero_parts(const Chunk& chunk, std::byte* out) {
  for (const Chunk::Slab& slab : chunk.slabs) {
    for (const MappedPart& part : slab.tensor->parts) {
      if (part.kind != MappedPart::Kind::Zeros) continue;
      for (const BoxMap& map : clip(part.map, Side::Result, slab.box))
        fill_with_zeros(map, slab.in(out));
    }
  }
}

/// The elements of a map as they lie in a message, from `at` on, which then moves past them.
View next_in_message(const View& by_loops, const DType& dtype, std::byte*& at) {
  View view = View::packed(by_loops.box, dtype, at);
  at += view.bytes();
  return view;
}

}  // namespace

ChunkExchange::ChunkExchange(Session& session, Link* link, const Manifest& manifest,
                             const Save& save, std::int64_t chunk_bytes)
    : session_(&session),
      link_(link),
      manifest_(&manifest),
      save_(&save),
      chunk_bytes_(chunk_bytes) {
  const WriteTasks& tasks = save.write_tasks();
  for (std::size_t slice = 0; slice < tasks.slices.size(); ++slice) {
    for (const PieceWrite& write : tasks.writes_by_slice[slice])
      held_.emplace(write.id, Holding(slice, write));
  }
  if (link == nullptr) return;
  outgoing_ = std::make_shared<Buffer>(chunk_bytes + kSealBytes);
  incoming_ = std::make_shared<Buffer>(chunk_bytes + kSealBytes);
}

void ChunkExchange::assemble(const std::map<int, const Chunk*>& chunks, std::byte* out) {
  const int rank = session_->rank();
  const int size = session_->size();
  std::map<int, std::vector<Copy>> by_sender;
  if (const auto own = chunks.find(rank); own != chunks.end()) {
    for (Copy& copy : copies_for(*own->second, /*are_own=*/false))
      by_sender[manifest_->stream_of(copy.piece).rank].push_back(std::move(copy));
    fill_zero_parts(*own->second, out);
  }
  // In turn d, each rank sends to the one d above it and receives from the one d below. So every
  // send meets its receive, and no cycle of waiting can form.
  for (int turn = 1; turn < size && link_ != nullptr; ++turn) {
    const int to = (rank + turn) % size;
    const int from = (rank + size - turn) % size;
    std::vector<Link::Transfer> sends;
    std::vector<Link::Transfer> receives;
    if (const auto chunk = chunks.find(to); chunk != chunks.end()) {
      const std::vector<Copy> copies = copies_for(*chunk->second, /*are_own=*/true);
      if (!copies.empty()) sends.push_back(pack(to, copies));
    }
    const auto expected = by_sender.find(from);
    if (expected != by_sender.end()) {
      std::int64_t bytes = kSealBytes;
      for (const Copy& copy : expected->second)
        bytes += copy.map.elements() * copy.slab->dtype->size;
      receives.push_back({.ticket = link_->next_from(from), .buffer = incoming_, .bytes = bytes});
    }
    if (!sends.empty() || !receives.empty()) link_->exchange(sends, receives, session_->poll());
    if (!receives.empty()) unpack(receives.front(), expected->second, out);
  }
  with_sources(by_sender[rank], [&](const Copy& copy, const View& source) {
    copy_mapped(copy.map, source, copy.slab->in(out));
  });
}

/// The copies that fill a chunk, from all pieces or from just this rank's. Both come in one order.
std::vector<ChunkExchange::Copy> ChunkExchange::copies_for(const Chunk& chunk, bool are_own) const {
  std::vector<Copy> copies;
  const auto add = [&](const Chunk::Slab& slab, const BoxMap& map, PieceId piece) {
    for (BoxMap& one : clip(map, Side::Source, manifest_->box_of(piece)))
      copies.push_back({.slab = &slab, .piece = piece, .map = std::move(one)});
  };
  const auto add_pieces = [&](const Chunk::Slab& slab, const BoxMap& map, int array) {
    if (!are_own) {
      for (const int piece : manifest_->layout_of(array).pieces.within(map.bounds(Side::Source)))
        add(slab, map, {.array = array, .piece = piece});
      return;
    }
    for (auto own = held_.lower_bound({.array = array});
         own != held_.end() && own->first.array == array; ++own)
      add(slab, map, own->first);
  };
  for (const Chunk::Slab& slab : chunk.slabs) {
    for (const MappedPart& part : slab.tensor->parts) {
      if (part.kind != MappedPart::Kind::Stored) continue;
      for (const BoxMap& map : clip(part.map, Side::Result, slab.box))
        add_pieces(slab, map, part.array);
    }
  }
  return copies;
}

/// Calls `take` for each of these copies from this rank's pieces, in order, with its source in host
/// memory.
void ChunkExchange::with_sources(const std::vector<Copy>& copies, const TakeCopy& take) const {
  const WriteTasks& tasks = save_->write_tasks();
  std::vector<StagedSlice> slices;
  for (const Copy& copy : copies) {
    const auto& [position, write] = held_.at(copy.piece);
    const StagedSlice& slice = tasks.slices[position];
    if (slice.is_sliceable) {
      slices.push_back(StagedSlice::of_box(slice.array, *slice.views.front().dtype, write.shard,
                                           copy.map.bounds(Side::Source)));
    } else {
      slices.push_back(slice);
    }
  }
  Batches batches(slices, save_->stager(), {.batch = chunk_bytes_, .total = chunk_bytes_});
  for (const Batches::Batch& batch : batches.all()) {
    batches.stage(batch);
    for (std::size_t i = batch.begin; i < batch.end; ++i) {
      const int shard = slices[i].shard == kNone ? held_.at(copies[i].piece).second.shard : 0;
      take(copies[i], slices[i].views[shard]);
    }
    batches.release(batch);
  }
}

Link::Transfer ChunkExchange::pack(int peer, const std::vector<Copy>& copies) {
  std::byte* at = outgoing_->data();
  with_sources(copies, [&](const Copy& copy, const View& source) {
    const View from = view_by_loops(copy.map, Side::Source, source);
    copy_box(from, next_in_message(from, *copy.slab->dtype, at), from.box);
  });
  const std::int64_t bytes = at - outgoing_->data() + kSealBytes;
  seal(outgoing_->slice(0, bytes));
  return {.ticket = link_->next_to(peer), .buffer = outgoing_, .bytes = bytes};
}

void ChunkExchange::unpack(const Link::Transfer& message, const std::vector<Copy>& copies,
                           std::byte* out) {
  unseal(message);
  std::byte* at = message.data().data();
  for (const Copy& copy : copies) {
    const View to = view_by_loops(copy.map, Side::Result, copy.slab->in(out));
    copy_box(next_in_message(to, *to.dtype, at), to, to.box);
  }
}

}  // namespace shardkeep
