// Turns destinations into batches of copies from located pieces, and explains failed reads.
#include "load/checkpoint.h"

#include <algorithm>
#include <set>
#include <unordered_map>

#include "directory/contents.h"
#include "directory/store_scope.h"
#include "formats/dcp/flat_names.h"
#include "formats/dcp/index_writer.h"
#include "formats/format_table.h"
#include "geometry/cast.h"
#include "load/matching.h"
#include "transfer/fetch.h"
#include "transfer/read_errors.h"

namespace shardkeep {
namespace {

/// Throws unless the stored array `source` can be read into `array`. The match has normally made
/// sure of that, but not every caller matches first.
void require_fit(const Manifest& manifest, const LocalArray& array, int source) {
  manifest.require_known_dtype(source);
  const DType& stored = *manifest.arrays.at(source).dtype;
  const auto fits = [&](const View& shard) { return lies_within(shard.box, array.shape); };
  if (array.shape != manifest.layout_of(source).shape || !std::ranges::all_of(array.shards, fits) ||
      (array.dtype != &stored && !can_cast(stored, *array.dtype))) {
    const std::string name = manifest.array_names()[source];
    fail({.code = ErrorCode::Mismatch, .key = unquoted_key(name)}, "a destination does not fit ",
         name);
  }
}

/// The positions of the destinations to read, in stored order. Of tied destinations only the last
/// is read, with a warning if another was to get a different stored array.
std::vector<int> order_reads(const Manifest& manifest, const Destinations& destinations,
                             Session& session) {
  std::vector<int> order;
  std::vector<int> shadowed;
  std::unordered_map<std::string, int> source_by_identity;
  for (int i = static_cast<int>(destinations.arrays.size()); i-- > 0;) {
    const LocalArray& array = destinations.arrays[i];
    const int source = destinations.sources.at(i);
    if (!array.holds_elements()) continue;
    if (std::string identity = array.identity(); !identity.empty()) {
      const auto [entry, is_new] = source_by_identity.emplace(std::move(identity), source);
      if (entry->second != source) shadowed.push_back(source);
      // Tied tensors on a device are each staged, as their framework may have to be told of each.
      if (!is_new && (array.staged_bytes == 0 || entry->second != source)) continue;
    }
    order.push_back(i);
  }
  if (!shadowed.empty()) {
    const std::vector<std::string> all_names = manifest.array_names();
    std::vector<std::string> names;
    names.reserve(shadowed.size());
    for (const int source : shadowed) names.push_back(all_names[source]);
    session.warn({concat("not loading ", short_list(names),
                         ": the tensor is tied to another "
                         "here but was not when saved, and takes the other's values")});
  }
  std::ranges::sort(order, {}, [&](int i) { return destinations.sources[i]; });
  return order;
}

/// The arrays at `order` as slices. An array on a device that exceeds `batch_bytes` is cut into
/// boxes, if its Stager can take those.
std::vector<StagedSlice> cut_into_slices(const std::vector<LocalArray>& arrays,
                                         const std::vector<int>& order, std::int64_t batch_bytes) {
  std::vector<StagedSlice> slices;
  for (const int number : order) {
    const LocalArray& array = arrays[number];
    if (!array.is_sliceable || array.staged_bytes <= batch_bytes) {
      slices.push_back(StagedSlice::whole(number, array));
      continue;
    }
    const std::int64_t elements = std::max(batch_bytes, limits::kReadBytes) / array.dtype->size;
    for (int shard = 0; shard < std::ssize(array.shards); ++shard) {
      for (const Box& box : split(array.shards[shard].box, elements)) {
        if (!box.empty()) slices.push_back(StagedSlice::of_box(number, array, shard, box));
      }
    }
  }
  return slices;
}

}  // namespace

Checkpoint::Checkpoint(Store& store, ResolvedCheckpoint found)
    : step_directory_(std::move(found.step_directory)),
      store_(step_directory_ ? step_directory_.get() : &store),
      manifest_(std::move(found.manifest)),
      locations_(std::move(found.locations)),
      has_second_checkpoint_(found.has_second_checkpoint),
      source_(make_piece_source(*store_, manifest_, locations_)) {}

std::string Checkpoint::present_to_planner(const Session& session, bool with_containers) {
  if (!manifest_.stock_index.empty()) return manifest_.stock_index;
  if (session.size() == manifest_.world_size) assign_dcp_names(manifest_, session.rank());
  for (Node& node : manifest_.nodes) {
    if (is_container(node.kind) && !with_containers) node.dcp_name.reset();
  }
  return describe_for_dcp(manifest_);
}

void Checkpoint::select(const Selection& selection) {
  std::vector<Node> selected = apply_selection(manifest_.nodes, selection);
  original_nodes_ = std::exchange(manifest_.nodes, std::move(selected));
  excluded_ = selection.excluded;
  tree_.reset();
}

const TreeIndex& Checkpoint::tree() { return tree_ ? *tree_ : tree_.emplace(manifest_.nodes); }

std::vector<ResultNode> Checkpoint::match(Session& session, const State& target,
                                          const MatchOptions& options, MatchReport& report) const {
  session.enter("checking the state");
  check_shards(target);
  return agree_on_match(session, manifest_, target, options,
                        {.patterns = excluded_, .saved = &original_nodes()}, report);
}

std::int64_t Checkpoint::finish_checks(Session& session, std::int64_t memory,
                                       ChunkChecksums::Effort effort) {
  const StoreScope scope(session, *store_);
  PieceReader reader(session, *store_, manifest_, locations_, memory, checksums_);
  return source_->finish_checks(reader, effort);
}

std::vector<std::vector<Overlap>> Checkpoint::find_opaque(Session& session,
                                                          const Destinations& destinations,
                                                          std::int64_t memory) {
  with_reader(session, memory, [&](PieceReader& reader) { locate(reader, destinations); });
  std::vector<std::vector<Overlap>> found(destinations.arrays.size());
  for (std::size_t i = 0; i < found.size(); ++i) {
    const std::vector<View>& shards = destinations.arrays[i].shards;
    for (int shard = 0; shard < std::ssize(shards); ++shard) {
      for (const PieceId id :
           pieces_within(manifest_, destinations.sources[i], shards[shard].box)) {
        found[i].push_back(
            {.shard = shard,
             .id = id,
             .part = intersect(manifest_.box_of(id), shards[shard].box).value_or(Box{}),
             .is_opaque = source_->at(id).form == Placement::Form::Pickled});
      }
    }
    if (std::ranges::none_of(found[i], &Overlap::is_opaque)) found[i].clear();
  }
  return found;
}

void Checkpoint::read(Session& session, const Destinations& destinations, Stager* stager,
                      std::int64_t memory) {
  with_reader(session, memory, [&](PieceReader& reader) {
    const std::set<PieceId> pieces = locate(reader, destinations);
    const std::int64_t batch_bytes = staging_bytes(memory - fetch_buffer_bytes(*store_, memory));
    std::vector<StagedSlice> slices = cut_into_slices(
        destinations.arrays, order_reads(manifest_, destinations, session), batch_bytes);
    Batches batches(slices, stager, batch_bytes);
    reader.detect_shared_reads(pieces);
    // A rank that needs fewer batches than its peers ends with empty ones.
    const std::size_t count = reader.agree_on_batches(batches.all().size());
    for (std::size_t i = 0; i < count; ++i) {
      const Batches::Batch batch = i < batches.all().size() ? batches.all()[i] : Batches::Batch{};
      batches.stage(batch);
      const auto staged = std::span(slices).subspan(batch.begin, batch.end - batch.begin);
      source_->read_elements(reader, copies_for(staged, destinations.sources));
      batches.release(batch);
    }
  });
}

void Checkpoint::read_items(Session& session, const std::vector<PieceId>& pieces,
                            std::int64_t memory, const TakeItem& take) {
  with_reader(session, memory, [&](PieceReader& reader) {
    source_->locate(reader, {pieces.begin(), pieces.end()});
    source_->read_items(reader, pieces, take);
  });
}

/// Runs one step that reads data, with a reader that lasts for that step.
void Checkpoint::with_reader(Session& session, std::int64_t memory,
                             const std::function<void(PieceReader&)>& work) {
  const StoreScope scope(session, *store_);
  session.enter("reading data");
  PieceReader reader(session, *store_, manifest_, locations_, memory, checksums_);
  try {
    work(reader);
  } catch (const Error& error) {
    diagnose_read_failure(error);
  }
}

/// Rethrows the failure of a read under its true cause. A file may be missing because the whole
/// checkpoint has gone since it was opened, and that is no damage.
void Checkpoint::diagnose_read_failure(const Error& error) const {
  ErrorDetails details = error.details();
  if (details.code == ErrorCode::FileNotFound) details.code = ErrorCode::FileLost;
  // A peer that has lost a file sends zeros for it, if another host may have a copy.
  const bool may_be_gone = details.code == ErrorCode::FileLost ||
                           (details.code == ErrorCode::Damaged && locations_.has_spares());
  if (may_be_gone && manifest_.format == Format::Native) {  // only its saves have ids
    if (is_replaced(*store_, manifest_.id)) {
      fail(ErrorCode::Stale,
           "a newer save replaced the checkpoint while it was being read; load it again");
    }
    if (step_directory_ && list_checkpoint(*store_).manifest_ids.empty()) {
      fail(ErrorCode::StepDeleted, "the step was deleted while it was being read; load it again");
    }
  }
  fail(details, error.what());
}

/// Checks the destinations, and locates and returns the pieces that they overlap.
std::set<PieceId> Checkpoint::locate(PieceReader& reader, const Destinations& destinations) {
  std::set<PieceId> pieces;
  for (std::size_t i = 0; i < destinations.arrays.size(); ++i) {
    const int source = destinations.sources.at(i);
    require_fit(manifest_, destinations.arrays[i], source);
    for (const View& shard : destinations.arrays[i].shards) {
      for (const PieceId id : pieces_within(manifest_, source, shard.box)) pieces.insert(id);
    }
  }
  require_whole_arrays(manifest_, {destinations.sources.begin(), destinations.sources.end()});
  source_->locate(reader, pieces);
  return pieces;
}

/// The copies that fill staged slices. `sources` is as in Destinations.
std::vector<CopyRequest> Checkpoint::copies_for(std::span<const StagedSlice> slices,
                                                const std::vector<int>& sources) const {
  std::vector<CopyRequest> copies;
  for (const StagedSlice& slice : slices) {
    for (const View& view : slice.views) {
      for (const PieceId id : pieces_within(manifest_, sources[slice.array], view.box)) {
        const LocatedPiece piece = source_->piece(id);
        if (piece.placement->form != Placement::Form::Elements) {
          const std::string name = manifest_.array_names()[id.array];
          fail({.code = ErrorCode::Unsupported, .key = unquoted_key(name)}, name,
               " is a tensor subclass, and not plain elements");
        }
        copies.push_back({.source = piece, .view = &view});
      }
    }
  }
  return copies;
}

}  // namespace shardkeep
