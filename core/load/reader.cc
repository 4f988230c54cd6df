#include "load/reader.h"

#include <algorithm>
#include <deque>
#include <set>
#include <unordered_map>

#include "base/crc32.h"
#include "formats/dcp/item_reader.h"
#include "formats/dcp/zstd.h"
#include "store/mount.h"

namespace shardkeep {
namespace {

/// Takes the steps that torch left undone in a conjugated or negated view.
std::string with_signs_resolved(Bytes data, const Arrangement& elements) {
  const DType& dtype = *elements.dtype;
  const bool is_complex = dtype.name.starts_with("complex");
  if (!is_complex && dtype.kind != DType::Kind::Float) fail("it is a negated view of integers");
  std::string resolved(text_of(data));
  const auto flip_sign = [&](std::size_t end) { resolved[end - 1] ^= '\x80'; };
  for (std::size_t end = dtype.size; end <= resolved.size(); end += dtype.size) {
    if (is_complex && elements.is_negated) flip_sign(end - (dtype.size / 2));
    if (elements.is_negated != (is_complex && elements.is_conjugated)) flip_sign(end);
  }
  return resolved;
}

void scatter(const Read::Span& span, Bytes data) {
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

void decompress_and_scatter(const Read::Span& span, Bytes data, const DType& dtype) {
  const std::string item = decompress_zstd(text_of(data), span.source.box->elements() * dtype.size);
  const Placement inner = open_item(item, *span.source.box, dtype);
  if (inner.form != Placement::Form::Elements) fail("it changed while it was being read");
  scatter({{span.source.id, span.source.box, &inner}, 0, inner.extent.bytes, span.targets},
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

std::string PieceReader::path_of(int file) const {
  return store_->path_of(manifest_->file_name(file));
}

void PieceReader::detect_shared_reads(const std::set<PieceId>& pieces) {
  if (session_->size() == 1) return;
  // Two sets that have many bytes in common are likely to share one of their lowest draws.
  const std::uint32_t machine = crc32(bytes_of(machine_identity()));
  std::set<std::uint64_t> lowest;
  for (const PieceId id : pieces) {
    if (manifest_->piece_bytes(id) < limits::kAlignment) continue;  // such as each optimizer step
    const std::uint64_t draw = std::hash<std::string>{}(wire::encode(std::pair(machine, id)));
    lowest.insert(draw / static_cast<std::uint64_t>(manifest_->piece_bytes(id)));
    if (lowest.size() > limits::kSampledPieces) lowest.erase(std::prev(lowest.end()));
  }
  is_shared_read_ =
      session_->gather_scatter(std::vector(lowest.begin(), lowest.end()), [](const auto& all) {
        std::unordered_map<std::uint64_t, int> readers;
        for (const auto& hashes : all) {
          for (const std::uint64_t hash : hashes) ++readers[hash];
        }
        std::vector<int> is_shared_read(all.size());
        std::ranges::transform(all, is_shared_read.begin(), [&](const auto& hashes) {
          return std::ranges::any_of(hashes, [&](std::uint64_t hash) { return readers[hash] > 1; })
                     ? 1
                     : 0;
        });
        return is_shared_read;
      }) == 1;
}

std::size_t PieceReader::agree_on_turns(std::size_t needed) {
  if (!locations_->needs_peers()) return needed;
  return session_->gather(needed, [](const auto& all) { return std::ranges::max(all); });
}

std::vector<Read> PieceReader::plan(const std::vector<Want>& wants) const {
  return plan_reads(wants, manifest_->block_bytes, read_sizes(*store_, memory_));
}

void PieceReader::fill(const std::vector<Want>& wants) {
  std::vector<Read> reads = plan(wants);
  for (const Read& read : reads) {
    for (const Read::Span& span : read.spans) {
      const Placement& stored = *span.source.placement;
      // A compressed item is checked whole, once it is decompressed.
      if (stored.block_crcs == nullptr && !stored.extent.crc && !stored.is_compressed) {
        checksums_->count_unchecked(span.end - span.begin);
      }
    }
  }
  perform(std::move(reads));
}

void PieceReader::perform(std::vector<Read> reads) {
  session_->poll()();
  const Clock::Duration start = session_->clock().now();
  Fetch request{std::move(reads), [this](const Read& read, Bytes bytes) { deliver(read, bytes); }};
  request.is_shared_read = is_shared_read_;
  std::int64_t bytes = 0;
  for (const Read& read : request.reads) bytes += read.range.bytes;
  if (locations_->has_spares()) {
    fetch_from_any_copy(request);
  } else {
    fetch(*session_, *store_, *manifest_, *locations_, request, memory_);
  }
  session_->count(bytes, start);
}

void PieceReader::fetch_from_any_copy(Fetch& request) {
  std::map<const Read*, Error> failures;
  request.tolerate = [&](const Read& read, const Error& error) {
    const std::scoped_lock lock(mutex_);
    failures.emplace(&read, error);
  };
  for (;; ++request.attempt) {
    fetch(*session_, *store_, *manifest_, *locations_, request, memory_);
    std::set<const Placement*> suspects;  // one checksum covers all reads of such an extent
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
    if (session_->gather(again.size(), [](const auto& all) { return std::ranges::max(all); }) == 0)
      return;
    request.reads = std::move(again);
    failures.clear();
    checksums_->forget_blocks();
  }
}

void PieceReader::read_bundles(const std::vector<Bundle>& bundles, const Take& take) {
  std::vector<std::size_t> starts;
  std::int64_t room = 0;
  for (std::size_t i = 0; i < bundles.size(); ++i) {
    std::int64_t bytes = 0;
    for (const Extent& extent : bundles[i].extents) bytes += extent.bytes;
    if (starts.empty() || bytes > room) {
      starts.push_back(i);
      room = std::min(memory_ / 4, limits::kPieceBytes);
    }
    room -= bytes;
  }
  starts.resize(agree_on_turns(starts.size()) + 1, bundles.size());
  for (std::size_t turn = 0; turn + 1 < starts.size(); ++turn) {
    std::vector<std::vector<std::string>> read;
    read_batch(std::span(bundles).subspan(starts[turn], starts[turn + 1] - starts[turn]), read);
    for (std::size_t i = 0; i < read.size(); ++i) take(starts[turn] + i, std::move(read[i]));
  }
}

void PieceReader::read_batch(std::span<const Bundle> bundles,
                             std::vector<std::vector<std::string>>& out) {
  std::deque<std::pair<View, Placement>> as_bytes;
  std::vector<Want> wants;
  out.resize(bundles.size());
  for (std::size_t i = 0; i < bundles.size(); ++i) {
    out[i].reserve(bundles[i].extents.size());  // so that short strings stay where they are
    for (const Extent& extent : bundles[i].extents) {
      // A damaged foreign index must not fill the memory.
      if (extent.bytes > limits::kPieceBytes && manifest_->format != Format::Native) {
        const auto file = open_if_present(*store_, manifest_->file_name(extent.file));
        if (file) about(bundles[i].id, [&] { require_size(*file, *manifest_, extent.file); });
      }
      std::string& bytes = out[i].emplace_back(extent.bytes, '\0');
      auto& [view, placement] = as_bytes.emplace_back();
      view = View::of_bytes(mutable_bytes_of(bytes).data(), extent.bytes);
      placement = {Placement::Form::Elements,
                   extent,
                   {view.dtype, 0, view.strides},
                   false,
                   bundles[i].block_crcs};
      wants.push_back({{bundles[i].id, &view.box, &placement}, &view});
    }
  }
  perform(plan(wants));
}

void PieceReader::deliver(const Read& read, Bytes bytes) {
  for (const Read::Span& span : read.spans) {
    const Source& source = span.source;
    const Bytes data = bytes.subspan(
        source.placement->extent.offset + span.begin - read.range.offset, span.end - span.begin);
    verify(span, data);
    if (read.in_place != nullptr) continue;
    about(source.id, [&] {
      if (source.placement->is_compressed) {
        decompress_and_scatter(span, data, *manifest_->arrays[source.id.array].dtype);
      } else {
        scatter(span, data);
      }
    });
  }
}

void PieceReader::verify(const Read::Span& span, Bytes data) {
  const Placement& placement = *span.source.placement;
  if (placement.block_crcs == nullptr && !placement.extent.crc) return;
  const std::int64_t block = manifest_->block_bytes;
  for (std::int64_t at = span.begin; at < span.end; at += block) {
    const std::uint32_t crc = crc32(data.subspan(at - span.begin, std::min(block, span.end - at)));
    const bool has_blocks = placement.block_crcs != nullptr;
    if (has_blocks ? crc == placement.block_crcs[at / block]
                   : checksums_->add(span.source.id, placement.extent, at / block, crc, block)) {
      continue;
    }
    const char* whole = manifest_->format == Format::Native ? "index" : "zip entry";
    fail_damaged(path_of(placement.extent.file), " is damaged: the ", has_blocks ? "block" : whole,
                 " at byte ", placement.extent.offset + (has_blocks ? at : 0), ", a part of ",
                 manifest_->array_names()[span.source.id.array],
                 ", fails its checksum; restore the file, or load an earlier checkpoint");
  }
}

}  // namespace shardkeep
