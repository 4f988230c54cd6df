#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "load/locator.h"
#include "load/match/match.h"
#include "load/match/match_report.h"
#include "load/match/selection.h"
#include "load/resolve.h"
#include "state/staging.h"

namespace shardkeep {

/// Memory to fill from stored arrays.
struct Destinations {
  /// Their shapes are the stored ones, and their dtypes are the stored ones or can be cast to.
  std::vector<LocalArray> arrays;
  /// For each, the stored array.
  std::vector<int> sources;
};

/// What one shard of a destination has in common with one stored piece.
struct Overlap {
  int shard = 0;
  PieceId id;
  Box part;
  /// Whether the piece is a tensor subclass, and not elements.
  bool is_opaque = false;
};

/// A checkpoint of any format, opened for reading. It writes nothing to the store.
/// Its methods that take a session are collective: all ranks that opened it call them together.
class Checkpoint {
 public:
  /// `store` must outlive this object.
  Checkpoint(Store& store, ResolvedCheckpoint found);
  Checkpoint(const Checkpoint&) = delete;
  Checkpoint& operator=(const Checkpoint&) = delete;
  ~Checkpoint() = default;

  [[nodiscard]] const Manifest& manifest() const { return manifest_; }

  [[nodiscard]] bool has_second_checkpoint() const { return has_second_checkpoint_; }
  /// Where it lies, which is a step's directory if the path was a run's root.
  [[nodiscard]] std::string path() const { return store_->path_of(""); }
  /// Whether any rank has it.
  [[nodiscard]] bool has_file(int file) const { return !locator_.is_lost(file); }
  /// Of a piece that has been read, or that find_opaque() has looked at.
  [[nodiscard]] const Placement& placement(PieceId id) const { return locator_.at(id); }

  /// The .metadata for a DCP planner on this rank, whose own versions then have the names. It may
  /// lack the places. Only torch_xla's planners can be shown plain containers whole.
  std::string present_to_planner(const Session& session, bool with_containers);

  /// From here on, the saved tree is as the selection has it.
  void select(const Selection& selection);
  /// The saved tree as it was before that.
  [[nodiscard]] const std::vector<Node>& original_nodes() const {
    return original_nodes_.empty() ? manifest_.nodes : original_nodes_;
  }
  /// Of the saved tree as it is now.
  const TreeIndex& tree();

  /// Pairs `target` with the saved tree, and throws unless that succeeds on all ranks.
  std::vector<ResultNode> match(Session& session, const State& target, const MatchOptions& options,
                                MatchReport& match_report) const;

  /// The same on all ranks.
  [[nodiscard]] bool may_have_opaque_pieces() const;

  /// For each destination: nothing if it needs no opaque piece, and otherwise all its overlaps.
  /// Reads no address.
  std::vector<std::vector<Overlap>> find_opaque(Session& session, const Destinations& destinations,
                                                std::int64_t memory);

  /// Fills the destinations, which need no opaque piece, and checks every byte that has a checksum.
  /// No rank changes any before all have found their files present and of the right size. A block
  /// that fails its checksum is found only on the way, and leaves the destinations undefined.
  void read(Session& session, const Destinations& destinations, Stager* stager,
            std::int64_t memory);

  /// Reads values and opaque pieces, each as torch.load takes it. `take` gets them in order, with
  /// their positions in the list.
  void read_items(Session& session, const std::vector<PieceId>& pieces, std::int64_t memory,
                  const std::function<void(std::size_t, std::string)>& take);

  /// After the last read of a foreign checkpoint: checks the chunks that were read in parts.
  /// Returns the bytes, of all ranks together, that were read and could not be checked.
  std::int64_t finish_checks(Session& session, std::int64_t memory,
                             ChunkChecksums::Effort effort = ChunkChecksums::Effort::Reasonable);

 private:
  void with_reader(Session& session, std::int64_t memory,
                   const std::function<void(PieceReader&)>& work);
  std::set<PieceId> locate(PieceReader& reader, const Destinations& destinations);
  [[nodiscard]] std::vector<Want> wants_of(std::span<const StagedSlice> slices,
                                           const std::vector<int>& sources) const;
  [[nodiscard]] std::string assemble_item(PieceId id, std::vector<std::string> parts);

  std::shared_ptr<Store> step_directory_;
  Store* store_;
  Manifest manifest_;
  FileLocations locations_;
  bool has_second_checkpoint_;
  PieceLocator locator_;
  ChunkChecksums checksums_;
  std::vector<Node> original_nodes_;
  std::optional<TreeIndex> tree_;
  std::vector<std::string> excluded_;
};

}  // namespace shardkeep
