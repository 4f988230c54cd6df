// The step of a load that fills tensors: cuts them into batches, and runs the pipeline from the
// storage to their memory.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "load/chunk_streams.h"
#include "load/map/mapped_reads.h"
#include "load/piece_source.h"
#include "state/staging.h"
#include "transfer/read_pipeline.h"

namespace shardkeep {

/// Memory to fill from stored arrays.
struct Destinations {
  /// Each has the shape of its stored array, and its dtype or one that it can be cast to.
  std::vector<LocalArray> arrays = {};
  /// For each of `arrays`, the number of the stored array.
  std::vector<int> sources = {};
};

/// How tensors are to be read.
struct TensorReadOptions {
  /// Brings the tensors to their devices. It may be null if all lie in host memory.
  Stager* stager = nullptr;
  /// Bytes of host memory for buffers, and for tensors on their way to a device.
  std::int64_t memory = limits::kDefaultMemory;
  ReadSharing sharing = ReadSharing::Default;
  /// Stands in for machine_identity(), if it is not empty.
  std::string machine = {};
};

/// An open checkpoint's parts, as read_tensors() uses them. No pointer is null.
struct TensorSource {
  Store* store;
  const Manifest* manifest;
  const FileLocations* locations;
  /// The places of the pieces, which include every one that the destinations overlap.
  const PieceSource* pieces;
  ChunkStreams* streams = nullptr;
  PieceReader* reader;
  /// Whether the manifest may have arrays of a layout map. All ranks pass the same.
  bool is_mapped = false;
};

/// Collective. Fills the destinations. No rank changes any of them before all have called this.
void read_tensors(Session& session, const TensorSource& source, const Destinations& destinations,
                  const TensorReadOptions& options);

/// Throws unless a located piece is plain elements, and not a pickled tensor subclass.
void require_elements(const Manifest& manifest, const LocatedPiece& piece);

}  // namespace shardkeep
