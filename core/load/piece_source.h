// The seam between the one read path and the ways in which pieces are stored.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "load/reader.h"

namespace shardkeep {

/// Gets a pickled piece, as torch.load takes it, and the piece's position in the list of those that
/// were asked for. It is called on the caller's thread, in the order of that list.
using TakeItem = std::function<void(std::size_t position, std::string item)>;

/// Tells where the bytes of a checkpoint's pieces lie, and reads them. There is a subclass for each
/// way of storing pieces, and make_piece_source() chooses among them.
///
/// A source lives as long as its checkpoint is open, and remembers the pieces that it has located.
/// Each call does its I/O through the PieceReader that it is given, and is collective if that
/// reader's methods are.
class PieceSource {
 public:
  virtual ~PieceSource() = default;

  /// Finds out where these pieces lie, by reading no more indexes or framing than it takes. Throws
  /// if no rank has the file of one of them, or if what it reads is damaged.
  void locate(PieceReader& reader, const std::set<PieceId>& pieces);

  /// The placement of a located piece. Its form is never Unopened.
  [[nodiscard]] const Placement& at(PieceId id) const { return located_.at(id).placement; }
  /// A located piece as a CopyRequest needs it.
  [[nodiscard]] LocatedPiece piece(PieceId id) const {
    const Located& located = located_.at(id);
    return {.id = id, .box = &located.box, .placement = &located.placement};
  }

  /// Whether a piece of a tensor may turn out to be a pickled tensor subclass. No I/O.
  [[nodiscard]] virtual bool may_have_opaque_pieces() const = 0;

  /// Reads located pieces that are pickled, and verifies what has a checksum.
  virtual void read_items(PieceReader& reader, const std::vector<PieceId>& pieces,
                          const TakeItem& take) = 0;

  /// Collective, after the last read. Verifies what could not be verified as it was read. Returns
  /// the bytes, of all ranks together, that were read and remain unverified.
  virtual std::int64_t finish_checks(PieceReader& reader, ChunkChecksums::Effort effort) = 0;

 protected:
  /// The arguments must outlive the source.
  PieceSource(Store& store, const Manifest& manifest, const FileLocations& locations)
      : store_(&store), manifest_(&manifest), locations_(&locations) {}

  /// Calls add() for each of these pieces, which are new, and whose files some rank has.
  virtual void find(PieceReader& reader, const std::vector<PieceId>& pieces) = 0;
  void add(PieceId id, Placement placement);

  [[nodiscard]] Store& store() const { return *store_; }
  [[nodiscard]] const Manifest& manifest() const { return *manifest_; }
  [[nodiscard]] const FileLocations& locations() const { return *locations_; }

 private:
  struct Located {
    Box box;
    Placement placement;
  };

  [[noreturn]] void fail_for_lost_files() const;

  Store* store_;
  const Manifest* manifest_;
  const FileLocations* locations_;
  std::map<PieceId, Located> located_;
};

/// The source for a manifest's format. The arguments must outlive it.
std::unique_ptr<PieceSource> make_piece_source(Store& store, const Manifest& manifest,
                                               const FileLocations& locations);

}  // namespace shardkeep
