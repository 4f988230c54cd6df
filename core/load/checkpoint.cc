// Prepares each step of a load, locates the pieces that it needs, and explains failed reads.
#include "load/checkpoint.h"

#include <algorithm>
#include <set>

#include "directory/contents.h"
#include "directory/store_scope.h"
#include "formats/dcp/flat_names.h"
#include "formats/dcp/index_writer.h"
#include "formats/format_table.h"
#include "geometry/cast.h"
#include "load/compare.h"
#include "load/map/quantized.h"
#include "load/matching.h"
#include "transfer/fetch.h"
#include "transfer/read_errors.h"

namespace shardkeep {
namespace {

/// Throws unless the stored array `source` can be read into `array`. The match has normally made
/// sure of that, but not every caller matches first.
void require_fit(const Manifest& manifest, const LocalArray& array, int source) {
  manifest.require_readable(source);
  const DType& stored = *manifest.arrays.at(source).dtype;
  const auto fits = [&](const View& shard) { return lies_within(shard.box, array.shape); };
  if (array.shape != manifest.layout_of(source).shape || !std::ranges::all_of(array.shards, fits) ||
      (array.dtype != &stored && !can_cast(stored, *array.dtype))) {
    const std::string name = manifest.array_names()[source];
    fail({.code = ErrorCode::Mismatch, .key = unquoted_key(name)}, "a destination does not fit ",
         name);
  }
}

/// If the checkpoint is one rank's file of DTensors: throws unless its shard of `array` has `box`.
void require_within_shard(const Manifest& manifest, int array, const Box& box) {
  if (manifest.other_ranks == 0 || box.empty()) return;
  const Layout& layout = manifest.layout_of(array);
  if (!layout.pieces.empty() && layout.pieces[0].contains(box)) return;
  const std::string name = manifest.array_names()[array];
  fail({.code = ErrorCode::Usage, .key = unquoted_key(name)},
       "this file is one rank's, and has only ",
       layout.pieces.empty() ? "an empty shard" : "the shard " + box_text(layout.pieces[0]), " of ",
       name, ", whose shape is ", shape_text(layout.shape),
       "; pass the directory that has the files of all ranks");
}

/// Collective. Throws unless the layout maps of all ranks have made tensors of the same names,
/// shapes and sources.
void require_same_tensors(Session& session, const NamedTensors& tensors) {
  std::string summary;
  for (const auto& [name, tensor] : tensors)
    summary += wire::encode(std::pair(name, std::pair(tensor.shape, tensor.arrays())));
  if (session.unite(std::vector{Fingerprint::of(bytes_of(summary))}).size() > 1)
    fail(ErrorCode::Usage, "the ranks' layout maps differ; pass the same map on all");
}

}  // namespace

Checkpoint::Checkpoint(Store& store, ResolvedCheckpoint found)
    : step_directory_(std::move(found.step_directory)),
      store_(step_directory_ ? step_directory_.get() : &store),
      manifest_(std::move(found.manifest)),
      locations_(std::move(found.locations)),
      has_second_checkpoint_(found.has_second_checkpoint),
      source_(make_piece_source(*store_, manifest_, locations_)) {
  mark_quantized(manifest_);
}

std::string Checkpoint::present_to_planner(const Session& session, bool with_containers) {
  if (!manifest_.stock_index.empty()) return manifest_.stock_index;
  if (session.size() == manifest_.world_size) assign_dcp_names(manifest_, session.rank());
  for (Node& node : manifest_.nodes) {
    if (is_container(node.kind) && !with_containers) node.dcp_name.reset();
  }
  return describe_for_dcp(manifest_);
}

std::string Checkpoint::read_model_config(Session& session, const std::string& name) {
  if (!traits_of(manifest_.format).is_model_weights || manifest_.files.empty()) return "";
  const StoreScope scope(session, *store_);
  // The path is the folder, or else the model's one file or its index.
  const std::string first = manifest_.file_name(0);
  const bool is_folder = !first.empty() && !first.starts_with("../");
  const std::string path = store_->path_of("");
  if (!is_folder && !is_model_file(path.substr(path.rfind('/') + 1))) return "";
  // Only the hosts that have the weights need have their config.
  int reader = 0;
  while (reader < session.size() && !locations_.has(reader, /*file=*/0)) ++reader;
  std::string config;
  if (session.rank() == reader) {
    config =
        read_file(*store_, is_folder ? name : "../" + name, limits::kCompanionBytes).value_or("");
  }
  return session.maximum(config);
}

void Checkpoint::map(Session& session, const LayoutMap& layout_map, bool dequantizes,
                     std::int64_t memory) {
  session.enter("applying the layout map");
  NamedTensors tensors = mappable_tensors(manifest_);
  if (dequantizes) tensors = dequantize(manifest_, std::move(tensors), read_model_config(session));
  if (layout_map) tensors = layout_map(std::move(tensors));
  require_same_tensors(session, tensors);
  apply_layout_map(manifest_to_map(), tensors, [&](const std::vector<std::pair<int, int>>& pairs) {
    return compare_arrays(session, *this, pairs, memory);
  });
  tree_.reset();
}

void Checkpoint::replace_tensors(const NamedTensors& tensors) {
  apply_layout_map(manifest_to_map(), tensors);
  tree_.reset();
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

void Checkpoint::read(Session& session, const Destinations& destinations,
                      const TensorReadOptions& options) {
  with_reader(session, options.memory, [&](PieceReader& reader) {
    locate(reader, destinations);
    read_tensors(session,
                 {.store = store_,
                  .manifest = &manifest_,
                  .locations = &locations_,
                  .pieces = source_.get(),
                  .streams = &streams_,
                  .reader = &reader,
                  .is_mapped = is_mapped_},
                 destinations, options);
  });
}

void Checkpoint::read_items(Session& session, const std::vector<PieceId>& pieces,
                            std::int64_t memory, const TakeItem& take) {
  with_reader(session, memory, [&](PieceReader& reader) {
    for (const PieceId id : pieces) manifest_.require_readable(id.array);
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

/// Checks the destinations, and locates the pieces that they overlap.
void Checkpoint::locate(PieceReader& reader, const Destinations& destinations) {
  std::set<PieceId> pieces;
  std::set<PieceId> mapped_pieces;
  std::set<int> arrays;
  for (std::size_t i = 0; i < destinations.arrays.size(); ++i) {
    const int source = destinations.sources.at(i);
    require_fit(manifest_, destinations.arrays[i], source);
    const auto& mapped = manifest_.arrays[source].mapped;
    if (!mapped) arrays.insert(source);
    for (const View& shard : destinations.arrays[i].shards) {
      for (const PieceId id : pieces_within(manifest_, source, shard.box)) pieces.insert(id);
      if (!mapped) {
        require_within_shard(manifest_, source, shard.box);
        continue;
      }
      for (const auto& [array, view] : sources_of(manifest_, *mapped, shard.box)) {
        require_within_shard(manifest_, array, view.box);
        arrays.insert(array);
        for (const PieceId id : pieces_within(manifest_, array, view.box)) mapped_pieces.insert(id);
      }
    }
  }
  pieces.insert(mapped_pieces.begin(), mapped_pieces.end());
  if (manifest_.other_ranks == 0) require_whole_arrays(manifest_, arrays);
  source_->locate(reader, pieces);
  for (const PieceId id : mapped_pieces) require_elements(manifest_, source_->piece(id));
}

}  // namespace shardkeep
