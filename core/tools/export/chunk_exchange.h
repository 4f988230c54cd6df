// Brings the elements of an export's files to the ranks that write them.
//
// Each writer's tensors are cut into chunks of a few MiB. In step s every writer assembles its
// chunk s, from what it holds itself and from one message of each other rank that holds a part. All
// ranks derive the same parts in the same order from the plan, so a message is just elements and a
// CRC.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <vector>

#include "save/save.h"

namespace shardkeep {

/// A stretch of one file.
struct Chunk {
  /// A box of one tensor, which is contiguous in the file.
  struct Slab {
    const MappedTensor* tensor = nullptr;
    /// The tensor's array in the manifest.
    int array = 0;
    Box box = {};
    const DType* dtype = nullptr;
    /// Where it begins in the chunk.
    std::int64_t offset = 0;

    [[nodiscard]] View in(std::byte* chunk) const {
      return View::packed(box, *dtype, chunk + offset);
    }
  };

  /// The file's position among all.
  std::size_t file = 0;
  std::vector<Slab> slabs = {};
  std::int64_t bytes = 0;
};

/// One rank's side of the exchange.
class ChunkExchange {
 public:
  /// `save` has the pieces that this rank supplies, and `manifest` is its plan. `link` may be null
  /// if no writer needs another rank's piece. All must outlive the exchange.
  ChunkExchange(Session& session, Link* link, const Manifest& manifest, const Save& save,
                std::int64_t chunk_bytes);

  /// Collective. One step: `chunks` has the chunk of each rank that writes one, and `out` gets this
  /// rank's. Throws if a message has been changed on the way.
  void assemble(const std::map<int, const Chunk*>& chunks, std::byte* out);

 private:
  /// The elements that one piece gives to one slab.
  struct Copy {
    const Chunk::Slab* slab;
    PieceId piece;
    BoxMap map;
  };
  /// Where this rank has a piece: a position in WriteTasks::slices, and its write.
  using Holding = std::pair<std::size_t, PieceWrite>;
  using TakeCopy = std::function<void(const Copy&, const View& source)>;

  [[nodiscard]] std::vector<Copy> copies_for(const Chunk& chunk, bool are_own) const;
  void with_sources(const std::vector<Copy>& copies, const TakeCopy& take) const;
  Link::Transfer pack(int peer, const std::vector<Copy>& copies);
  static void unpack(const Link::Transfer& message, const std::vector<Copy>& copies,
                     std::byte* out);

  Session* session_;
  Link* link_;
  const Manifest* manifest_;
  const Save* save_;
  std::int64_t chunk_bytes_;
  std::map<PieceId, Holding> held_;
  std::shared_ptr<Buffer> outgoing_;
  std::shared_ptr<Buffer> incoming_;
};

}  // namespace shardkeep
