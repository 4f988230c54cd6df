// One Stream for each wanted piece, and the rounds that feed them.
#include "load/chunk_streams.h"

#include <algorithm>
#include <cstring>
#include <map>
#include <optional>

#include "formats/zstd.h"

namespace shardkeep {

/// One piece on its way from stored bytes to its targets.
class ChunkStreams::Stream {
 public:
  explicit Stream(const LocatedPiece& source) : source_(source) {}

  [[nodiscard]] const LocatedPiece& source() const { return source_; }
  [[nodiscard]] const std::vector<CopyRequest>& copies() const { return copies_; }

  /// The decompressed bytes [first, second) that hold all that these copies want of one piece.
  static ByteRange wanted_by(const std::vector<CopyRequest>& copies) {
    const LocatedPiece& source = copies.front().source;
    const Arrangement& elements = source.placement->elements;
    ByteRange wanted{limits::kTensorBytes, 0};
    for (const CopyRequest& copy : copies) {
      const auto part = intersect(*source.box, copy.view->box);
      if (!part) continue;
      std::int64_t first = 0;
      std::int64_t last = 0;
      for (std::size_t axis = 0; axis < part->axes(); ++axis) {
        first += (part->offsets[axis] - source.box->offsets[axis]) * elements.strides[axis];
        last += (part->end(axis) - 1 - source.box->offsets[axis]) * elements.strides[axis];
      }
      wanted = {std::min(wanted.first, first),
                std::max(wanted.second, last + elements.dtype->size)};
    }
    return wanted;
  }

  [[nodiscard]] bool can_serve(const std::vector<CopyRequest>& copies) const {
    return source_.id == copies.front().source.id && decompressed_ <= wanted_by(copies).first;
  }

  void aim_at(std::vector<CopyRequest> copies) {
    copies_ = std::move(copies);
    const auto is_whole = [&](const CopyRequest& copy) {
      return copy.view->box.contains(*source_.box);
    };
    // A piece that is wanted whole is read to its very end, which proves that it has the right
    // size.
    wanted_end_ =
        std::ranges::any_of(copies_, is_whole) ? total_bytes() : wanted_by(copies_).second;
    is_satisfied_ = false;
  }

  /// Whether the targets have been filled.
  [[nodiscard]] bool is_satisfied() const { return is_satisfied_; }
  /// Whether a later call could go on with it.
  [[nodiscard]] bool is_paused() const { return decoder_.has_value(); }
  [[nodiscard]] std::int64_t memory() const { return decoder_ ? decoder_->memory() : 0; }
  [[nodiscard]] std::int64_t unread_bytes() const {
    return source_.placement->extent.bytes - used_;
  }

  /// The next stored bytes to read: `most` of them, or as many as are likely to be needed.
  [[nodiscard]] Read::Span next_span(std::int64_t most) const {
    // Compressed data is hardly ever longer than the plain data, but it comes in blocks.
    constexpr std::int64_t kZstdBlockBytes = 128 * limits::kKiB;
    const std::int64_t likely = wanted_end_ - decompressed_ + kZstdBlockBytes;
    return {.source = source_,
            .begin = used_,
            .end = used_ + std::min({most, likely, unread_bytes()}),
            .targets = {}};
  }

  /// Takes the next stored bytes, of which it may leave some unused. Returns how many bytes of
  /// elements it has made of them.
  std::int64_t feed(Bytes in) {
    const Placement& placement = *source_.placement;
    if (placement.decompressed_bytes == 0) {
      scatter(in, /*at=*/0);
      is_satisfied_ = true;
      return std::ssize(in);
    }
    const std::int64_t before = decompressed_;
    const std::int64_t given = std::ssize(in);
    const bool is_last = placement.inline_bytes || given == unread_bytes();
    ZstdDecoder& decoder = decoder_ ? *decoder_ : decoder_.emplace();
    decompress_wanted(decoder, in);
    const bool is_complete = decompressed_ == total_bytes();
    // Only the end of the frame may follow the last element.
    for (std::byte extra{}; is_complete;) {
      if (decoder.decode(in, {&extra, 1}) > 0) fail_for_size("longer");
      if (in.empty()) break;
    }
    used_ += given - std::ssize(in);
    is_satisfied_ = is_complete ? is_last : decompressed_ >= wanted_end_;
    if (is_last && (is_complete || !is_satisfied_)) {
      decoder.require_end_of_frame();
      if (!is_complete) fail_for_size("shorter");
    }
    if (is_satisfied_ && (is_complete || placement.inline_bytes)) decoder_.reset();
    return decompressed_ - before;
  }

 private:
  [[nodiscard]] std::int64_t total_bytes() const { return source_.placement->decompressed_bytes; }

  [[noreturn]] static void fail_for_size(const char* comparison) {
    fail_damaged("it is damaged, or of another save: a chunk is ", comparison, " than its shape");
  }

  /// Decompresses and scatters until the wanted elements are out, or `in` is used up.
  void decompress_wanted(ZstdDecoder& decoder, Bytes& in) {
    const std::int64_t element_bytes = source_.placement->elements.dtype->size;
    const Buffer buffer(
        std::clamp(wanted_end_ - decompressed_, element_bytes, limits::kStreamBufferBytes) +
        element_bytes);
    while (decompressed_ < wanted_end_) {
      // The last step may have ended within an element, whose first bytes go in front.
      const std::int64_t carried = std::ssize(partial_element_);
      std::memcpy(buffer.data(), partial_element_.data(), carried);
      const std::int64_t room = std::min(buffer.size() - carried, wanted_end_ - decompressed_);
      const std::int64_t made = decoder.decode(in, buffer.slice(carried, room));
      const std::int64_t whole = (carried + made) / element_bytes * element_bytes;
      scatter(buffer.slice(0, whole), decompressed_ - carried);
      partial_element_ = text_of(buffer.slice(whole, carried + made - whole));
      decompressed_ += made;
      if (made < room && in.empty()) return;
    }
  }

  /// Copies whole elements, which begin at byte `at` of the piece, to the targets that want them.
  void scatter(Bytes data, std::int64_t at) const {
    const Arrangement& elements = source_.placement->elements;
    const PackedRange range{source_.box, elements.dtype, at, at + std::ssize(data)};
    for (const CopyRequest& copy : copies_) {
      if (copy.view->data != nullptr && !data.empty())
        unpack_strided(data.data(), range, elements.strides, *copy.view);
    }
  }

  LocatedPiece source_;
  std::vector<CopyRequest> copies_;
  std::int64_t wanted_end_ = 0;
  bool is_satisfied_ = false;
  /// The piece's decoder. It takes megabytes, so it exists only from the first byte to the last.
  std::optional<ZstdDecoder> decoder_;
  /// How many stored bytes have gone into the decoder, and how many have come out.
  std::int64_t used_ = 0;
  std::int64_t decompressed_ = 0;
  std::string partial_element_;
};

ChunkStreams::ChunkStreams() = default;
ChunkStreams::~ChunkStreams() = default;

/// Returns a stream for each piece of the copies. Paused ones come first, as they have decoders
/// already, and then the largest, so that no large one is left to run alone at the end.
ChunkStreams::Streams ChunkStreams::start_streams(const std::vector<CopyRequest>& copies) {
  std::map<PieceId, std::vector<CopyRequest>> by_piece;
  for (const CopyRequest& copy : copies) by_piece[copy.source.id].push_back(copy);
  Streams streams;
  for (auto& [id, some] : by_piece) {
    const auto paused = std::ranges::find_if(
        paused_, [&some = some](const auto& stream) { return stream->can_serve(some); });
    if (paused == paused_.end()) {
      streams.push_back(std::make_unique<Stream>(some.front().source));
    } else {
      streams.push_back(std::move(*paused));
      paused_.erase(paused);
    }
    streams.back()->aim_at(std::move(some));
  }
  std::ranges::sort(streams, std::greater{}, [](const auto& stream) {
    return std::tuple(stream->is_paused(), stream->unread_bytes(), stream->source().id);
  });
  return streams;
}

void ChunkStreams::fill(PieceReader& reader, const std::vector<CopyRequest>& copies,
                        std::int64_t memory, const std::function<void(std::int64_t)>& on_filled) {
  // A running stream has a decoder and a buffer, and a paused one a decoder. Each kind gets a third
  // of the memory, which leaves the rest to the store's own buffers.
  const std::int64_t step = std::clamp(memory / 64, limits::kReadBytes, limits::kStreamReadBytes);
  const std::int64_t most_running = std::clamp<std::int64_t>(
      memory / 3 / (step + limits::kDecoderBytes), 1, limits::kRemoteRequests);

  const auto feed = [&](Stream& stream, Bytes bytes) {
    reader.count_unchecked(
        reader.naming_errors(stream.source().id, [&] { return stream.feed(bytes); }));
  };
  Streams waiting = start_streams(copies);
  Streams unasked = std::exchange(paused_, {});
  while (reader.agree_on_batches(waiting.size()) > 0) {
    // A round has as many bytes as the running streams may, in any number of small ones.
    std::map<PieceId, Stream*> running;
    std::vector<Read::Span> spans;
    std::size_t taken = 0;
    for (std::int64_t bytes = 0; taken < waiting.size() && bytes < most_running * step; ++taken) {
      Stream& stream = *waiting[taken];
      const std::optional<std::string>& inline_bytes = stream.source().placement->inline_bytes;
      const Read::Span span = stream.next_span(step);
      const bool keeps_decoder = span.end < stream.source().placement->extent.bytes ||
                                 !stream.copies().front().view->box.contains(*stream.source().box);
      bytes += keeps_decoder ? step : span.end - span.begin;
      if (span.begin == span.end) {
        feed(stream, inline_bytes ? bytes_of(*inline_bytes) : Bytes{});
      } else {
        running.emplace(stream.source().id, &stream);
        spans.push_back(span);
      }
    }
    reader.read_spans(std::move(spans), [&](const Read::Span& span, Bytes bytes) {
      feed(*running.at(span.source.id), bytes);
    });

    const auto round = std::ranges::subrange(waiting.begin(),
                                             waiting.begin() + static_cast<std::ptrdiff_t>(taken));
    for (std::unique_ptr<Stream>& stream : round) {
      if (!stream->is_satisfied()) continue;
      on_filled(bytes_filled_by(stream->copies()));
      if (stream->is_paused()) pause(std::move(stream), unasked, memory / 3);
      stream.reset();
    }
    waiting.erase(std::ranges::remove_if(round, [](const auto& one) { return !one; }).begin(),
                  round.end());
  }
  std::ranges::move(unasked, std::back_inserter(paused_));
}

/// Keeps a stream for the next call, if there is room once the `unasked` ones are dropped, which an
/// earlier call paused. It never takes the place of one of this call's: the slabs of a tensor ask
/// for the same streams again and again, and those would all be gone by their next turn.
void ChunkStreams::pause(std::unique_ptr<Stream> stream, Streams& unasked, std::int64_t memory) {
  std::int64_t held = stream->memory();
  for (const Streams* some : {&paused_, &unasked}) {
    for (const std::unique_ptr<Stream>& one : *some) held += one->memory();
  }
  for (; held > memory && !unasked.empty(); unasked.pop_back()) held -= unasked.back()->memory();
  if (held <= memory || paused_.empty()) paused_.push_back(std::move(stream));
}

}  // namespace shardkeep
