// Turns reads of mapped tensors into reads of stored ones. It does no I/O.
//
// Most parts of a map take a plain box of a stored array. The destination's memory is then viewed
// in that array's coordinates, and filled as in any load, with no further copy. Other parts take
// every second row, say, or have to be dequantized. Those pass through a buffer, slab by slab.
#pragma once

#include <cstdint>
#include <utility>
#include <vector>

#include "base/bytes.h"
#include "manifest/manifest.h"

namespace shardkeep {

/// Asks that a view be filled from a stored array.
struct ArrayRead {
  int array = kNone;
  View view = {};
};

/// For each stored array that a box of a mapped tensor needs, a box around all that it needs of it.
/// The views have no memory.
std::vector<ArrayRead> sources_of(const Manifest& manifest, const MappedTensor& tensor,
                                  const Box& box);

/// The boxes that together are all of `box` but the tensor's kept elements. Nothing if those are
/// interleaved with others.
std::optional<std::vector<Box>> boxes_not_kept(const MappedTensor& tensor, const Box& box);

/// The reads that fill some views of mapped tensors.
class MappedReads {
 public:
  /// A small box of a stored array that goes through the buffer, and where its elements go then.
  struct Slab {
    std::optional<Scaling> scaling = {};
    /// The elements that `uses` take from.
    Box elements = {};
    /// The stored box, and after it that of the scales if there are any.
    std::vector<ArrayRead> reads = {};
    std::vector<std::pair<BoxMap, const View*>> uses = {};

    /// Once `reads` are done: fills the destinations. Any thread may call it.
    void deliver() const;
  };

  /// `manifest` must outlive this object.
  explicit MappedReads(const Manifest& manifest) : manifest_(&manifest) {}

  /// Plans to fill `view`, which must outlive this object.
  void add(const MappedTensor& tensor, const View& view);

  /// The reads that go straight to a destination.
  [[nodiscard]] const std::vector<ArrayRead>& direct() const { return direct_; }
  /// Cuts the slabs into rounds that each fit in `buffer`, and gives them their places in it.
  std::vector<std::span<const Slab>> rounds(const Buffer& buffer);
  /// The size that the buffer needs, which is `budget` at most, unless a single slab is larger.
  [[nodiscard]] std::int64_t buffer_bytes(std::int64_t budget) const;
  void write_zeros() const;

 private:
  void add_slabs(const MappedPart& like, const std::vector<BoxMap>& maps, const View& view);

  const Manifest* manifest_;
  std::vector<ArrayRead> direct_;
  std::vector<Slab> slabs_;
  std::vector<std::pair<BoxMap, const View*>> zeros_;
};

}  // namespace shardkeep
