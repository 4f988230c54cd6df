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

/// The boxes of a shard on a device that a read has to stage. Those leave out what a layout map
/// keeps, as all that is staged is copied to the device.
std::vector<Box> boxes_to_stage(const Manifest& manifest, int source, const LocalArray& array,
                                const Box& shard) {
  const auto& mapped = manifest.arrays[source].mapped;
  if (!mapped) return {shard};
  const auto boxes = array.is_sliceable ? boxes_not_kept(*mapped, shard) : std::nullopt;
  if (boxes) return *boxes;
  const std::string name = manifest.array_names()[source];
  fail({.code = ErrorCode::Unsupported, .key = unquoted_key(name)},
       "the layout map keeps a part of ", name,
       ", but a load can only overwrite this tensor whole; fill that part with zeros instead");
}

/// The destinations at `order` as slices. An array on a device that exceeds `batch_bytes` is cut
/// into boxes, if its Stager can take those.
std::vector<StagedSlice> cut_into_slices(const Manifest& manifest, const Destinations& destinations,
                                         const std::vector<int>& order, std::int64_t batch_bytes) {
  std::vector<StagedSlice> slices;
  for (const int number : order) {
    const LocalArray& array = destinations.arrays[number];
    const int source = destinations.sources[number];
    const bool skips_some = array.staged_bytes > 0 && manifest.arrays[source].has_kept_part();
    if (!skips_some && (!array.is_sliceable || array.staged_bytes <= batch_bytes)) {
      slices.push_back(StagedSlice::whole(number, array));
      continue;
    }
    const std::int64_t elements = std::max(batch_bytes, limits::kReadBytes) / array.dtype->size;
    for (int shard = 0; shard < std::ssize(array.shards); ++shard) {
      for (const Box& part : boxes_to_stage(manifest, source, array, array.shards[shard].box)) {
        for (const Box& box : split(part, elements)) {
          if (!box.empty()) slices.push_back(StagedSlice::of_box(number, array, shard, box));
        }
      }
    }
  }
  return slices;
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

void Checkpoint::read(Session& session, const Destinations& destinations, Stager* stager,
                      std::int64_t memory) {
  with_reader(session, memory, [&](PieceReader& reader) {
    const std::set<PieceId> pieces = locate(reader, destinations);
    const std::int64_t buffer_bytes =
        is_mapped_ ? std::min(memory / 8, limits::kMappedBufferBytes) : 0;
    const std::int64_t batch_bytes =
        staging_bytes(memory - fetch_buffer_bytes(*store_, memory) - buffer_bytes);
    std::vector<StagedSlice> slices = cut_into_slices(
        manifest_, destinations, order_reads(manifest_, destinations, session), batch_bytes);
    Batches batches(slices, stager, batch_bytes);
    reader.detect_shared_reads(pieces);
    // A rank that needs fewer batches than its peers ends with empty ones.
    const std::size_t count = reader.agree_on_batches(batches.all().size());
    for (std::size_t i = 0; i < count; ++i) {
      const Batches::Batch batch = i < batches.all().size() ? batches.all()[i] : Batches::Batch{};
      batches.stage(batch);
      const auto staged = std::span(slices).subspan(batch.begin, batch.end - batch.begin);
      fill(reader, staged, destinations.sources, session.poll(), buffer_bytes);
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
  std::set<PieceId> mapped_pieces;
  std::set<int> arrays;
  for (std::size_t i = 0; i < destinations.arrays.size(); ++i) {
    const int source = destinations.sources.at(i);
    require_fit(manifest_, destinations.arrays[i], source);
    const auto& mapped = manifest_.arrays[source].mapped;
    if (!mapped) arrays.insert(source);
    for (const View& shard : destinations.arrays[i].shards) {
      for (const PieceId id : pieces_within(manifest_, source, shard.box)) pieces.insert(id);
      if (!mapped) continue;
      for (const auto& [array, view] : sources_of(manifest_, *mapped, shard.box)) {
        arrays.insert(array);
        for (const PieceId id : pieces_within(manifest_, array, view.box)) mapped_pieces.insert(id);
      }
    }
  }
  pieces.insert(mapped_pieces.begin(), mapped_pieces.end());
  require_whole_arrays(manifest_, arrays);
  source_->locate(reader, pieces);
  for (const PieceId id : mapped_pieces) require_elements(id);
  return pieces;
}

/// Fills staged slices. `sources` is as in Destinations.
void Checkpoint::fill(PieceReader& reader, std::span<const StagedSlice> slices,
                      const std::vector<int>& sources, const Poll& poll,
                      std::int64_t buffer_bytes) {
  std::vector<CopyRequest> copies;
  MappedReads mapped(manifest_);
  for (const StagedSlice& slice : slices) {
    const int source = sources[slice.array];
    for (const View& view : slice.views) {
      if (manifest_.arrays[source].mapped) mapped.add(*manifest_.arrays[source].mapped, view);
      add_copies(source, view, copies);
    }
  }
  for (const ArrayRead& read : mapped.direct()) add_copies(read.array, read.view, copies);
  source_->read_elements(reader, copies);
  if (!is_mapped_) return;

  mapped.write_zeros();
  const Buffer buffer(mapped.buffer_bytes(buffer_bytes));
  std::vector<std::span<const MappedReads::Slab>> rounds = mapped.rounds(buffer);
  rounds.resize(reader.agree_on_batches(rounds.size()));
  for (const std::span<const MappedReads::Slab> slabs : rounds) {
    copies.clear();
    for (const MappedReads::Slab& slab : slabs) {
      for (const ArrayRead& read : slab.reads) add_copies(read.array, read.view, copies);
    }
    source_->read_elements(reader, copies);
    Workers(usable_threads(), slabs.size(), [&](const Workers::Context& context) {
      slabs[context.task].deliver();
    }).wait(poll);
  }
}

/// Appends the copies that fill a view from the located pieces of an array.
void Checkpoint::add_copies(int array, const View& view, std::vector<CopyRequest>& copies) const {
  for (const PieceId id : pieces_within(manifest_, array, view.box)) {
    require_elements(id);
    copies.push_back({.source = source_->piece(id), .view = &view});
  }
}

void Checkpoint::require_elements(PieceId id) const {
  if (source_->at(id).form == Placement::Form::Elements) return;
  const std::string name = manifest_.array_names()[id.array];
  fail({.code = ErrorCode::Unsupported, .key = unquoted_key(name)}, name,
       " is a tensor subclass, and not plain elements");
}

}  // namespace shardkeep
