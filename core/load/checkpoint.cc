#include "load/checkpoint.h"

#include <algorithm>
#include <set>
#include <unordered_map>

#include "directory/contents.h"
#include "directory/store_scope.h"
#include "formats/dcp/flat_names.h"
#include "formats/dcp/index_writer.h"
#include "formats/dcp/zstd.h"
#include "formats/torch/item_writer.h"
#include "formats/torch/zip.h"
#include "geometry/cast.h"
#include "load/matching.h"
#include "transfer/fetch.h"

namespace shardkeep {
namespace {

void require_fit(const Manifest& manifest, const LocalArray& array, int source) {
  manifest.require_known_dtype(source);
  const DType& stored = *manifest.arrays.at(source).dtype;
  const auto fits = [&](const View& shard) { return lies_within(shard.box, array.shape); };
  if (array.shape != manifest.layout_of(source).shape || !std::ranges::all_of(array.shards, fits) ||
      (array.dtype != &stored && !can_cast(stored, *array.dtype))) {
    fail("a destination does not fit ", manifest.array_names()[source]);
  }
}

/// The destinations to read, in stored order. Of tied ones only the last is read: they are one.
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
      // On a device, a framework may have to be told of each.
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
      locator_(*store_, manifest_, locations_) {}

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
                                          const MatchOptions& options,
                                          MatchReport& match_report) const {
  session.enter("checking the state");
  check_shards(target);
  return agree_on_match(session, manifest_, target, options, {excluded_, &original_nodes()},
                        match_report);
}

std::int64_t Checkpoint::finish_checks(Session& session, std::int64_t memory,
                                       ChunkChecksums::Effort effort) {
  if (manifest_.format == Format::Native) return 0;
  const StoreScope scope(session, *store_);
  session.enter("verifying the data");
  return checksums_.settle(session, *store_, manifest_, locations_, memory, effort);
}

bool Checkpoint::may_have_opaque_pieces() const {
  if (manifest_.format != Format::Native) return manifest_.format != Format::Safetensors;
  return std::ranges::any_of(manifest_.arrays,
                             [](const Array& array) { return !array.opaque_bytes.empty(); });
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
        found[i].push_back({shard, id,
                            intersect(manifest_.box_of(id), shards[shard].box).value_or(Box{}),
                            locator_.at(id).form == Placement::Form::Pickled});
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
    const std::size_t turns = reader.agree_on_turns(batches.all().size());
    for (std::size_t turn = 0; turn < turns; ++turn) {
      const Batches::Batch batch =
          turn < batches.all().size() ? batches.all()[turn] : Batches::Batch{};
      batches.stage(batch);
      reader.fill(wants_of(std::span(slices).subspan(batch.begin, batch.end - batch.begin),
                           destinations.sources));
      batches.release(batch);
    }
  });
}

void Checkpoint::read_items(Session& session, const std::vector<PieceId>& pieces,
                            std::int64_t memory,
                            const std::function<void(std::size_t, std::string)>& take) {
  with_reader(session, memory, [&](PieceReader& reader) {
    locator_.locate(reader, {pieces.begin(), pieces.end()});
    std::vector<PieceReader::Bundle> bundles;
    for (const PieceId id : pieces) {
      const Placement& placement = locator_.at(id);
      PieceReader::Bundle& bundle =
          bundles.emplace_back(id, std::vector<Extent>{}, placement.block_crcs);
      if (placement.pickle.empty()) bundle.extents.push_back(placement.extent);
      for (const auto& [key, extent] : placement.storages) bundle.extents.push_back(extent);
    }
    reader.read_bundles(bundles, [&](std::size_t i, std::vector<std::string> parts) {
      take(i, reader.about(pieces[i], [&] { return assemble_item(pieces[i], std::move(parts)); }));
    });
  });
}

void Checkpoint::with_reader(Session& session, std::int64_t memory,
                             const std::function<void(PieceReader&)>& work) {
  const StoreScope scope(session, *store_);
  session.enter("reading data");
  PieceReader reader(session, *store_, manifest_, locations_, memory, checksums_);
  try {
    work(reader);
  } catch (const Error& error) {
    const bool is_replaceable = manifest_.format == Format::Native;
    // A peer that has lost a file sends zeros for it, if another host may have a copy.
    const bool may_be_gone = error.code() == ErrorCode::FileNotFound ||
                             (error.code() == ErrorCode::Damaged && locations_.has_spares());
    if (may_be_gone && is_replaceable && is_replaced(*store_, manifest_.id)) {
      throw Error("a newer save replaced the checkpoint while it was being read; load it again",
                  ErrorCode::Stale);
    }
    if (may_be_gone && is_replaceable && step_directory_ &&
        list_checkpoint(*store_).manifest_ids.empty()) {
      throw Error("the step was deleted while it was being read; load it again",
                  ErrorCode::StepDeleted);
    }
    throw;
  }
}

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
  locator_.locate(reader, pieces);
  return pieces;
}

std::vector<Want> Checkpoint::wants_of(std::span<const StagedSlice> slices,
                                       const std::vector<int>& sources) const {
  std::vector<Want> wants;
  for (const StagedSlice& slice : slices) {
    for (const View& view : slice.views) {
      for (const PieceId id : pieces_within(manifest_, sources[slice.array], view.box)) {
        if (locator_.at(id).form != Placement::Form::Elements) {
          fail(manifest_.array_names()[id.array], " is a tensor subclass, and not plain elements");
        }
        wants.push_back({locator_.source(id), &view});
      }
    }
  }
  return wants;
}

std::string Checkpoint::assemble_item(PieceId id, std::vector<std::string> parts) {
  const Placement& placement = locator_.at(id);
  if (!placement.pickle.empty()) {
    std::vector<std::pair<std::string, std::string>> storages;
    storages.reserve(parts.size());
    for (std::size_t i = 0; i < parts.size(); ++i) {
      if (!placement.storages[i].second.crc) checksums_.count_unchecked(std::ssize(parts[i]));
      storages.emplace_back(placement.storages[i].first, std::move(parts[i]));
    }
    return frame_value(placement.pickle, storages);
  }
  std::string item = placement.is_compressed ? decompress_zstd(parts[0], manifest_.piece_bytes(id))
                                             : std::move(parts[0]);
  // A planner may store other bytes than a zip, and those have no checksum.
  if (manifest_.format == Format::Native) return item;
  if (Zip::begins(item)) {
    verify_zip(item);
  } else {
    checksums_.count_unchecked(std::ssize(item));
  }
  return item;
}

}  // namespace shardkeep
