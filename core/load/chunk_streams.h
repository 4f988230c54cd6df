// Reads the pieces that are zstd streams, as Orbax's chunks are, and those that lie within an
// index.
//
// A stream can only be decompressed from its start, and one chunk may have gigabytes. So many
// streams advance side by side, in rounds: each round reads a few megabytes of each, and the thread
// that has read them decompresses and scatters them. A stream stops after the last element that is
// wanted. It is then kept for a while, because tools and devices take a large tensor slab by slab.
#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <vector>

#include "load/reader.h"

namespace shardkeep {

/// Fills views from pieces for which Placement::is_streamed(). It lives as long as its checkpoint
/// is open. One thread uses it at a time.
class ChunkStreams {
 public:
  ChunkStreams();
  ChunkStreams(const ChunkStreams&) = delete;
  ChunkStreams& operator=(const ChunkStreams&) = delete;
  ~ChunkStreams();

  /// Performs the copies, within `memory` bytes. A view may have no memory, to check its piece
  /// without keeping it. `on_filled` hears of the bytes of the views as they are filled. Collective
  /// if the reader's methods are.
  void fill(PieceReader& reader, const std::vector<CopyRequest>& copies, std::int64_t memory,
            const std::function<void(std::int64_t)>& on_filled);

 private:
  class Stream;
  using Streams = std::deque<std::unique_ptr<Stream>>;

  Streams start_streams(const std::vector<CopyRequest>& copies);
  void pause(std::unique_ptr<Stream> stream, Streams& unasked, std::int64_t memory);

  /// The streams that have stopped before their ends, those of the latest call first.
  Streams paused_;
};

}  // namespace shardkeep
