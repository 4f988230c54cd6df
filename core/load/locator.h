// Finds out where pieces lie, by reading just the indexes and the framing that it takes.
#pragma once

#include <map>
#include <set>

#include "formats/native/data_file.h"
#include "load/reader.h"

namespace shardkeep {

/// It remembers what it has found. Its arguments must outlive it.
class PieceLocator {
 public:
  PieceLocator(Store& store, const Manifest& manifest, const FileLocations& locations)
      : store_(&store), manifest_(&manifest), locations_(&locations) {}

  /// Throws if a file is lost or truncated. Collective if the reader's methods are.
  void locate(PieceReader& reader, const std::set<PieceId>& pieces);

  /// Of a piece that has been located. Its form is not Unopened.
  [[nodiscard]] const Placement& at(PieceId id) const { return located_.at(id).placement; }
  [[nodiscard]] Source source(PieceId id) const {
    const Located& located = located_.at(id);
    return {id, &located.box, &located.placement};
  }
  [[nodiscard]] bool is_lost(int file) const;

 private:
  struct Located {
    Box box;
    Placement placement;
  };

  void add(PieceId id, Placement placement);
  void locate_own(PieceReader& reader, const std::vector<PieceId>& pieces);
  void locate_foreign(PieceReader& reader, const std::vector<PieceId>& pieces);
  [[noreturn]] void fail_for_lost_files() const;

  Store* store_;
  const Manifest* manifest_;
  const FileLocations* locations_;
  std::map<int, FileIndex> indexes_;
  std::map<PieceId, Located> located_;
};

}  // namespace shardkeep
