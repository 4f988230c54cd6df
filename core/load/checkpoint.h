// An open checkpoint, with a method for each step of a load. load.h has their order.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "formats/model_folder.h"
#include "load/map/layout_map.h"
#include "load/match/match.h"
#include "load/match/match_report.h"
#include "load/match/selection.h"
#include "load/piece_source.h"
#include "load/resolve.h"
#include "load/tensor_reader.h"

namespace shardkeep {

/// What one shard of a destination has in common with one stored piece.
struct Overlap {
  int shard = 0;
  PieceId id;
  Box part;
  /// Whether the piece is opaque: a pickled tensor subclass, and not plain elements.
  bool is_opaque = false;
};

/// A checkpoint of any format, opened for reading. It writes nothing to the store, and keeps no
/// file open between calls.
///
/// A method that takes a Session& is collective: all ranks that opened the checkpoint call it
/// together. `memory` is a budget of host memory in bytes. A read fails with the code Stale or
/// StepDeleted if the checkpoint has been replaced or deleted since it was opened.
class Checkpoint {
 public:
  /// `store` must outlive this object.
  Checkpoint(Store& store, ResolvedCheckpoint found);
  Checkpoint(const Checkpoint&) = delete;
  Checkpoint& operator=(const Checkpoint&) = delete;
  ~Checkpoint() = default;

  [[nodiscard]] const Manifest& manifest() const { return manifest_; }
  /// Whether stock DCP has saved to the directory after shardkeep did, so that it holds two.
  [[nodiscard]] bool has_second_checkpoint() const { return has_second_checkpoint_; }
  /// Where the checkpoint lies, which is a step's directory if the path was a run's root.
  [[nodiscard]] std::string path() const { return store_->path_of(""); }
  /// Whether any rank can open this data file.
  [[nodiscard]] bool has_file(int file) const { return !locations_.is_lost(file); }
  /// The placement of a piece that has been read, or that find_opaque() has looked at.
  [[nodiscard]] const Placement& placement(PieceId id) const { return source_->at(id); }

  /// The .metadata to show a DCP planner on this rank. Where replicas differed, this rank's
  /// versions get the plain names. The result may lack the places of the pieces. `with_containers`
  /// also lists containers that DCP stores whole, which only torch_xla's planners understand. Not
  /// collective.
  std::string present_to_planner(const Session& session, bool with_containers);

  /// The text of a file in the folder of a model's weights. It is the same on all ranks, and empty
  /// if the folder lacks it, or the checkpoint is no model's.
  std::string read_model_config(Session& session, const std::string& name = kConfigName);

  /// Dequantizes if asked, and applies a layout map, which may be empty. manifest() and tree() then
  /// show the result, in which moments have followed their weights. Call it once at most, and
  /// before select().
  void map(Session& session, const LayoutMap& layout_map, bool dequantizes, std::int64_t memory);
  /// Puts these tensors in the place of mappable_tensors(), and leaves optimizers as they are. All
  /// ranks must pass the same. Not collective.
  void replace_tensors(const NamedTensors& tensors);
  /// The manifest, for a tool to add mapped arrays to.
  Manifest& manifest_to_map() {
    is_mapped_ = true;
    return manifest_;
  }

  /// Applies a selection to the saved tree, which manifest() and tree() then show. Call it once at
  /// most.
  void select(const Selection& selection);
  /// The saved tree as it was before select().
  [[nodiscard]] const std::vector<Node>& original_nodes() const {
    return original_nodes_.empty() ? manifest_.nodes : original_nodes_;
  }
  /// An index of the saved tree, built on first use.
  const TreeIndex& tree();

  /// Pairs `target` with the saved tree, and returns the tree that the load is to give. Throws
  /// unless that succeeds on all ranks.
  std::vector<ResultNode> match(Session& session, const State& target, const MatchOptions& options,
                                MatchReport& report) const;

  /// Whether find_opaque() could find anything. The answer is the same on all ranks.
  [[nodiscard]] bool may_have_opaque_pieces() const { return source_->may_have_opaque_pieces(); }

  /// For each destination: nothing if it needs no opaque piece, and otherwise all its overlaps. The
  /// destinations need no addresses.
  std::vector<std::vector<Overlap>> find_opaque(Session& session, const Destinations& destinations,
                                                std::int64_t memory);

  /// Fills the destinations, which must need no opaque piece. No rank changes any of them before
  /// all have located their pieces, and so found their files. A block that fails its checksum is
  /// found only on the way, and leaves the destinations undefined.
  void read(Session& session, const Destinations& destinations, const TensorReadOptions& options);

  /// Reads values and opaque pieces, and gives each to `take`.
  void read_items(Session& session, const std::vector<PieceId>& pieces, std::int64_t memory,
                  const TakeItem& take);

  /// After the last read: verifies the chunks of a foreign checkpoint that were read in parts.
  /// Returns the bytes, of all ranks together, that were read and remain unverified.
  std::int64_t finish_checks(Session& session, std::int64_t memory,
                             ChunkChecksums::Effort effort = ChunkChecksums::Effort::Reasonable);

 private:
  void with_reader(Session& session, std::int64_t memory,
                   const std::function<void(PieceReader&)>& work);
  [[noreturn]] void diagnose_read_failure(const Error& error) const;
  void locate(PieceReader& reader, const Destinations& destinations);

  std::shared_ptr<Store> step_directory_;  // null unless the path was a run's root
  Store* store_;
  Manifest manifest_;
  FileLocations locations_;
  bool has_second_checkpoint_;
  std::unique_ptr<PieceSource> source_;
  ChunkChecksums checksums_;
  ChunkStreams streams_;
  std::vector<Node> original_nodes_;
  std::optional<TreeIndex> tree_;
  std::vector<std::string> excluded_;
  bool is_mapped_ = false;
};

}  // namespace shardkeep
