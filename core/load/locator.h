// A PieceSource that can be held by value, for a caller that only locates pieces.
#pragma once

#include "formats/native/data_file.h"
#include "load/piece_source.h"

namespace shardkeep {

class PieceLocator {
 public:
  PieceLocator(Store& store, const Manifest& manifest, const FileLocations& locations)
      : source_(make_piece_source(store, manifest, locations)) {}

  void locate(PieceReader& reader, const std::set<PieceId>& ids) { source_->locate(reader, ids); }
  [[nodiscard]] const Placement& at(PieceId id) const { return source_->at(id); }

 private:
  std::unique_ptr<PieceSource> source_;
};

}  // namespace shardkeep
