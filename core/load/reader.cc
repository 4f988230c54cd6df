// Reads planned ranges, verifies their blocks, and scatters the elements to their destinations.
#include "load/reader.h"

#include <algorithm>
#include <deque>
#include <map>
#include <mutex>

#include "base/crc32.h"
#include "formats/dcp/item_reader.h"
#include "formats/format_table.h"
#include "formats/zstd.h"
#include "transfer/read_errors.h"

namespace shardkeep {
namespace {

/// A copy of `data` with the sign bits flipped that a conjugated or negated view of torch's
/// implies.
std::string with_signs_resolved(Bytes data, const Arrangement& elements) {
  const DType& dtype = *elements.dtype;
  const bool is_complex = dtype.name.starts_with("complex");
  if (!is_complex && dtype.kind != DType::Kind::Float) {
    fail(ErrorCode::Unsupported, "it is a negated view of integers");
  }
  std::string resolved(text_of(data));
  const auto flip_sign = [&](std::size_t end) { resolved[end - 1] ^= '\x80'; };
  for (std::size_t end = dtype.size; end <= resolved.size(); end += dtype.size) {
    if (is_complex && elements.is_negated) flip_sign(end - (dtype.size / 2));
    if (elements.is_negated != (is_complex && elements.is_conjugated)) flip_sign(end);
  }
  return resolved;
}

/// Copies the elements of a span, whose bytes are `data`, to each target that wants some of them.
void scatter_elements(const Read::Span& span, Bytes data) {
  const Arrangement& elements = span.source.placement->elements;
  const PackedRange range{span.source.box, elements.dtype, span.begin - elements.start,
                          span.end - elements.start};
  if (span.source.is_packed()) {
    for (const View* target : span.targets) unpack(data.data(), range, *target);
    return;
  }
  std::string resolved;
  if (elements.is_conjugated || elements.is_negated) {
    data = bytes_of(resolved = with_signs_resolved(data, elements));
  }
  for (const View* target : span.targets) {
    unpack_strided(data.data(), range, elements.strides, *target);
  }
}

/// The same for a compressed item of stock DCP. The span is the whole item.
void decompress_and_scatter(const Read::Span& span, Bytes data, const DType& dtype) {
  const std::string item = decompress_zstd(text_of(data), span.source.box->elements() * dtype.size);
  const Placement inner = open_item(item, *span.source.box, dtype);
  if (inner.form != Placement::Form::Elements) {
    fail(ErrorCode::Conflict, "it changed while it was being read");
  }
  scatter_elements({.source = {.id = span.source.id, .box = span.source.box, .placement = &inner},
                    .begin = 0,
                    .end = inner.extent.bytes,
                    .targets = span.targets},
                   bytes_of(item).subspan(inner.extent.offset, inner.extent.bytes));
}

}  // namespace

PieceReader::PieceReader(Session& session, Store& store, const Manifest& manifest,
                         const FileLocations& locations, std::int64_t memory,
                         ChunkChecksums& checksums)
    : session_(&session),
      store_(&store),
      manifest_(&manifest),
      locations_(&locations),
      memory_(memory),
      checksums_(&checksums) {}

void PieceReader::fail_in_piece(const Error& error, PieceId id) const {
  const std::string name = manifest_->array_names()[id.array];
  const std::string path = path_of(manifest_->file_of(id));
  throw error.within(concat("cannot read ", name, " from ", path, ": "), unquoted_key(name), path);
}

std::string PieceReader::path_of(int file) const {
  return store_->path_of(manifest_->file_name(file));
}

std::size_t PieceReader::agree_on_batches(std::size_t needed) {
  return locations_->needs_peers() ? session_->maximum(needed) : needed;
}

std::int64_t PieceReader::verify_partial_chunks(ChunkChecksums::Effort effort) {
  session_->enter("verifying the data");
  return checksums_->verify_partial_chunks(*session_, *store_, *manifest_, *locations_, memory_,
                                           effort);
}

std::vector<Read> PieceReader::plan(const std::vector<CopyRequest>& copies) const {
  return plan_reads(copies, manifest_->block_bytes, read_sizes(*store_, memory_));
}

void PieceReader::fill(const std::vector<CopyRequest>& copies, bool is_shared_read) {
  perform({.reads = plan(copies),
           .deliver = [this](const Read& read, Bytes bytes) { deliver_elements(read, bytes); },
           .is_shared_read = is_shared_read});
}

void PieceReader::read_spans(std::vector<Read::Span> spans,
                             const std::function<void(const Read::Span&, Bytes)>& take) {
  perform({.reads = join_spans(std::move(spans), read_sizes(*store_, memory_)),
           .deliver = [&](const Read& read, Bytes bytes) {
             for (const Read::Span& span : read.spans)
               take(span, bytes.subspan(read.offset_of(span), span.end - span.begin));
           }});
}

/// Fetches and delivers the reads, and counts their bytes for the call's totals.
void PieceReader::perform(Fetch request) {
  session_->poll()();
  const Clock::Duration start = session_->clock().now();
  std::int64_t bytes = 0;
  for (const Read& read : request.reads) bytes += read.range.bytes;
  if (locations_->has_spares()) {
    fetch_from_any_copy(std::move(request));
  } else {
    fetch(*session_, *store_, *manifest_, *locations_, request, memory_);
  }
  session_->count(bytes, start);
}

/// Collective. Repeats each failed read on the next host that has its file, with a warning, until
/// no rank has a failure left. Throws once a read has no host left to try.
void PieceReader::fetch_from_any_copy(Fetch request) {
  std::mutex mutex;
  std::map<const Read*, Error> failures;
  request.tolerate = [&](const Read& read, const Error& error) {
    const std::scoped_lock lock(mutex);
    failures.emplace(&read, error);
  };
  for (;; ++request.attempt) {
    fetch(*session_, *store_, *manifest_, *locations_, request, memory_);
    // A chunk's one checksum cannot tell which of its reads was damaged, so all are repeated.
    std::set<const Placement*> suspects;
    for (const auto& [read, error] : failures) {
      const int file = read->range.file;
      const auto source = [&](int attempt) {
        return locations_->source(file, manifest_->files[file].stream.rank, session_->rank(),
                                  attempt);
      };
      const int next = request.attempt + 1;
      if (next == limits::kSourcesTried || source(next) == kNone) throw Error(error);
      session_->warn({concat("rank ", source(request.attempt), "'s copy of ", path_of(file),
                             " is damaged, so another host's was read; check that disk")});
      for (const Read::Span& span : read->spans) {
        if (span.source.placement->extent.crc) suspects.insert(span.source.placement);
      }
    }
    std::vector<Read> again;
    std::ranges::copy_if(request.reads, std::back_inserter(again), [&](const Read& read) {
      return failures.contains(&read) || suspects.contains(read.spans.front().source.placement);
    });
    if (session_->maximum(again.size()) == 0) return;
    request.reads = std::move(again);
    failures.clear();
    checksums_->forget_blocks();
  }
}

void PieceReader::read_raw(const std::vector<RawRead>& reads, const TakeRaw& take) {
  std::vector<std::size_t> starts;  // of the batches
  std::int64_t room = 0;
  for (std::size_t i = 0; i < reads.size(); ++i) {
    std::int64_t bytes = 0;
    for (const Extent& extent : reads[i].extents) bytes += extent.bytes;
    if (starts.empty() || bytes > room) {
      starts.push_back(i);
      room = std::min(memory_ / 4, limits::kPieceBytes);
    }
    room -= bytes;
  }
  // A rank that needs fewer batches than its peers ends with empty ones.
  starts.resize(agree_on_batches(starts.size()) + 1, reads.size());
  for (std::size_t batch = 0; batch + 1 < starts.size(); ++batch) {
    const std::size_t start = starts[batch];
    auto parts = read_raw_batch(std::span(reads).subspan(start, starts[batch + 1] - start));
    for (std::size_t i = 0; i < parts.size(); ++i) take(start + i, std::move(parts[i]));
  }
}

/// Returns the bytes of each extent of each read. An extent takes the same path as any tensor, as a
/// piece whose elements are bytes.
std::vector<std::vector<std::string>> PieceReader::read_raw_batch(std::span<const RawRead> reads) {
  std::vector<std::vector<std::string>> parts(reads.size());
  std::deque<std::pair<View, Placement>> as_bytes;
  std::vector<CopyRequest> copies;
  for (std::size_t i = 0; i < reads.size(); ++i) {
    const RawRead& read = reads[i];
    parts[i].reserve(read.extents.size());  // so that short strings stay where they are
    for (const Extent& extent : read.extents) {
      // A foreign index has no checksum, and a wrong size in it must not exhaust the memory.
      if (extent.bytes > limits::kPieceBytes && !traits_of(manifest_->format).has_file_indexes) {
        const auto file = open_if_present(*store_, manifest_->file_name(extent.file));
        if (file) naming_errors(read.id, [&] { require_size(*file, *manifest_, extent.file); });
      }
      std::string& bytes = parts[i].emplace_back(extent.bytes, '\0');
      auto& [view, placement] = as_bytes.emplace_back();
      view = View::of_bytes(mutable_bytes_of(bytes).data(), extent.bytes);
      placement = {.extent = extent,
                   .elements = {.dtype = view.dtype, .strides = view.strides},
                   .block_crcs = read.block_crcs};
      copies.push_back(
          {.source = {.id = read.id, .box = &view.box, .placement = &placement}, .view = &view});
    }
  }
  perform({.reads = plan(copies),
           .deliver = [this](const Read& read, Bytes bytes) { deliver(read, bytes); }});
  return parts;
}

void PieceReader::deliver_elements(const Read& read, Bytes bytes) {
  deliver(read, bytes);
  for (const Read::Span& span : read.spans) {
    const Placement& stored = *span.source.placement;
    // A compressed item is checked whole, once it is decompressed.
    if (stored.block_crcs == nullptr && !stored.extent.crc && !stored.is_compressed) {
      checksums_->count_unchecked(span.end - span.begin);
    }
  }
}

/// Verifies the bytes of one read, and scatters them unless they were read in place.
void PieceReader::deliver(const Read& read, Bytes bytes) {
  for (const Read::Span& span : read.spans) {
    const Bytes data = bytes.subspan(read.offset_of(span), span.end - span.begin);
    verify(span, data);
    if (read.in_place == nullptr) scatter(span, data);
  }
}

void PieceReader::scatter(const Read::Span& span, Bytes data) const {
  const LocatedPiece& source = span.source;
  naming_errors(source.id, [&] {
    if (source.placement->is_compressed) {
      decompress_and_scatter(span, data, *manifest_->arrays[source.id.array].dtype);
    } else {
      scatter_elements(span, data);
    }
  });
}

/// Checks each block of a span against its own CRC, or else adds it to the CRC of its chunk.
void PieceReader::verify(const Read::Span& span, Bytes data) {
  const Placement& placement = *span.source.placement;
  if (placement.block_crcs == nullptr && !placement.extent.crc) return;
  const std::int64_t block = manifest_->block_bytes;
  const bool is_shared = placement.block_crcs == nullptr && !span.source.is_packed();
  for (std::int64_t at = span.begin; at < span.end; at += block) {
    const std::uint32_t crc = crc32(data.subspan(at - span.begin, std::min(block, span.end - at)));
    const Extent& extent = placement.extent;
    if (placement.block_crcs != nullptr) {
      if (crc == placement.block_crcs[at / block]) continue;
      fail_checksum(*store_, *manifest_, span.source.id.array, extent.file, "block",
                    extent.offset + at);
    }
    if (checksums_->add(span.source.id, extent, at / block, crc, block, is_shared)) continue;
    const char* unit = traits_of(manifest_->format).has_file_indexes ? "index" : "zip entry";
    fail_checksum(*store_, *manifest_, span.source.id.array, extent.file, unit, extent.offset);
  }
}

}  // namespace shardkeep
