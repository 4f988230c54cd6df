#include "engine/checkpoint.h"

#include <algorithm>
#include <set>
#include <unordered_map>
#include <unordered_set>

#include "engine/directory.h"
#include "engine/fetch.h"
#include "engine/store_scope.h"
#include "foreign/zip.h"
#include "foreign/zstd.h"
#include "format/dcp_index.h"
#include "format/dcp_names.h"
#include "format/torch_item.h"
#include "geometry/cast.h"

namespace shardkeep {
namespace {

/// Joins one list of every rank's findings, keeping the order and each item once.
template <typename T>
void join(const std::vector<Findings>& all, std::vector<T> Findings::* list, Findings& joined) {
  std::unordered_set<T> seen;
  for (const Findings& findings : all) {
    for (const T& item : findings.*list) {
      if (seen.insert(item).second) (joined.*list).push_back(item);
    }
  }
}

void require_fit(const Manifest& manifest, const LocalArray& array, int source) {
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
    if (array.staged_bytes == 0) {
      const auto [entry, is_new] = source_by_identity.emplace(array.identity(), source);
      if (entry->second != source) shadowed.push_back(source);
      if (!is_new) continue;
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

std::vector<Portion> cut_into_portions(const std::vector<LocalArray>& arrays,
                                       const std::vector<int>& order, std::int64_t wave_bytes) {
  std::vector<Portion> portions;
  for (const int number : order) {
    const LocalArray& array = arrays[number];
    if (!array.is_sliceable || array.staged_bytes <= wave_bytes) {
      portions.push_back(Portion::whole(number, array));
      continue;
    }
    const std::int64_t elements = std::max(wave_bytes, limits::kReadBytes) / array.dtype->size;
    for (int shard = 0; shard < std::ssize(array.shards); ++shard) {
      for (const Box& box : split(array.shards[shard].box, elements)) {
        if (!box.empty()) portions.push_back(Portion::slice(number, array, shard, box));
      }
    }
  }
  return portions;
}

/// A mount's listing may lag behind, but then .metadata tells.
bool is_replaced(Store& store, const std::string& id) {
  const Listing listing = list_checkpoint(store);
  return DcpIndexes::read(store, listing).owner > id || find_newest_manifest(store, listing, id);
}

}  // namespace

Checkpoint::Checkpoint(Store& store, Survey found)
    : store_(&store),
      manifest_(std::move(found.manifest)),
      availability_(std::move(found.availability)),
      has_rival_(found.has_rival),
      locator_(store, manifest_, availability_) {}

std::string Checkpoint::present_to_planner(const Session& session, bool with_containers) {
  if (!manifest_.stock_index.empty()) return manifest_.stock_index;
  if (session.size() == manifest_.world_size) assign_dcp_names(manifest_, session.rank());
  for (Node& node : manifest_.nodes) {
    if (is_container(node.kind) && !with_containers) node.dcp_name.reset();
  }
  return describe_for_dcp(manifest_);
}

void Checkpoint::select(const Selection& selection) {
  manifest_.nodes = apply_selection(manifest_.nodes, selection);
}

std::vector<ResultNode> Checkpoint::match(Session& session, const State& target,
                                          const MatchOptions& options, Verdict& verdict) const {
  session.enter("checking the state");
  check_shards(target);
  Match match = match_state(manifest_, target, {session.rank(), session.size()}, options);
  if (session.exchange(static_cast<int>(match.findings.has_moved),
                       [](const auto& all) { return std::ranges::max(all) > 0; })) {
    match = match_state(manifest_, target, {session.rank(), session.size(), true}, options);
  }
  Findings joined;
  const auto gather = [&](const Pool& pool) {
    std::vector<Findings> all;
    for (const std::string& part : pool.parts) all.push_back(wire::decode<Findings>(part));
    for (const auto list : {&Findings::errors, &Findings::missing, &Findings::cast,
                            &Findings::from_lowest_rank, &Findings::by_number}) {
      join(all, list, joined);
    }
    join(all, &Findings::passed_over, joined);
    join(all, &Findings::not_chosen, joined);
    joined.has_match = std::ranges::any_of(all, &Findings::has_match);
    std::vector<int> nodes = joined.passed_over;
    nodes.insert(nodes.end(), joined.not_chosen.begin(), joined.not_chosen.end());
    return std::pair(nodes, nodes.empty() ? judge(manifest_, joined, options) : Verdict{});
  };
  std::vector<int> doubtful;
  std::tie(doubtful, verdict) = session.exchange_pooled({wire::encode(match.findings)}, gather);
  if (doubtful.empty()) return std::move(match.result);
  std::vector<int> asked;
  std::ranges::copy_if(doubtful, std::back_inserter(asked),
                       [&](int node) { return match.asked.at(node); });
  verdict = session.exchange(asked, [&](const auto& all) {
    std::unordered_set<int> by_any;
    for (const std::vector<int>& nodes : all) by_any.insert(nodes.begin(), nodes.end());
    for (auto* nodes : {&joined.passed_over, &joined.not_chosen}) {
      std::erase_if(*nodes, [&](int node) { return by_any.contains(node); });
    }
    return judge(manifest_, joined, options);
  });
  return std::move(match.result);
}

bool Checkpoint::may_have_opaque_pieces() const {
  if (manifest_.format != Format::Own) return manifest_.format != Format::Safetensors;
  return std::ranges::any_of(manifest_.arrays,
                             [](const Array& array) { return !array.opaque_bytes.empty(); });
}

std::vector<std::vector<Overlap>> Checkpoint::find_opaque(Session& session,
                                                          const Destinations& destinations,
                                                          std::int64_t memory) {
  with_reader(session, memory, [&](Reader& reader) { locate(reader, destinations); });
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
  with_reader(session, memory, [&](Reader& reader) {
    const std::set<PieceId> pieces = locate(reader, destinations);
    const std::int64_t wave_bytes = staging_bytes(memory - fetch_buffer_bytes(*store_, memory));
    std::vector<Portion> portions = cut_into_portions(
        destinations.arrays, order_reads(manifest_, destinations, session), wave_bytes);
    Waves waves(portions, stager, wave_bytes);
    reader.find_company(pieces);
    const std::size_t turns = reader.agree_on_turns(waves.all().size());
    for (std::size_t turn = 0; turn < turns; ++turn) {
      const Waves::Wave wave = turn < waves.all().size() ? waves.all()[turn] : Waves::Wave{};
      waves.stage(wave);
      reader.fill(wants_of(std::span(portions).subspan(wave.begin, wave.end - wave.begin),
                           destinations.sources));
      waves.release(wave);
    }
  });
}

void Checkpoint::read_items(Session& session, const std::vector<PieceId>& pieces,
                            std::int64_t memory,
                            const std::function<void(std::size_t, std::string)>& take) {
  with_reader(session, memory, [&](Reader& reader) {
    locator_.locate(reader, {pieces.begin(), pieces.end()});
    std::vector<Reader::Bundle> bundles;
    for (const PieceId id : pieces) {
      const Placement& placement = locator_.at(id);
      Reader::Bundle& bundle =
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
                             const std::function<void(Reader&)>& work) {
  const StoreScope scope(session, *store_);
  session.enter("reading data");
  Reader reader(session, *store_, manifest_, availability_, memory, tallies_);
  try {
    work(reader);
  } catch (const Error& error) {
    const bool is_replaceable = manifest_.format == Format::Own;
    // A peer that has lost a file sends zeros for it, if another host may have a copy.
    const bool may_be_gone = error.cause() == Cause::NotFound ||
                             (error.cause() == Cause::Damaged && availability_.has_spares());
    if (may_be_gone && is_replaceable && is_replaced(*store_, manifest_.id)) {
      fail("a newer save replaced the checkpoint while it was being read; load it again");
    }
    throw;
  }
}

std::set<PieceId> Checkpoint::locate(Reader& reader, const Destinations& destinations) {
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

std::vector<Want> Checkpoint::wants_of(std::span<const Portion> portions,
                                       const std::vector<int>& sources) const {
  std::vector<Want> wants;
  for (const Portion& portion : portions) {
    for (const View& view : portion.views) {
      for (const PieceId id : pieces_within(manifest_, sources[portion.array], view.box)) {
        if (locator_.at(id).form != Placement::Form::Elements) {
          fail(manifest_.array_names()[id.array], " is a tensor subclass, and not plain elements");
        }
        wants.push_back({locator_.source(id), &view});
      }
    }
  }
  return wants;
}

std::string Checkpoint::assemble_item(PieceId id, std::vector<std::string> parts) const {
  const Placement& placement = locator_.at(id);
  if (!placement.pickle.empty()) {
    std::vector<std::pair<std::string, std::string>> storages;
    storages.reserve(parts.size());
    for (std::size_t i = 0; i < parts.size(); ++i) {
      storages.emplace_back(placement.storages[i].first, std::move(parts[i]));
    }
    return frame_value(placement.pickle, storages);
  }
  std::string item = placement.is_compressed ? decompress_zstd(parts[0], manifest_.piece_bytes(id))
                                             : std::move(parts[0]);
  // A planner may store other bytes than a zip, and those have no checksum.
  if (manifest_.format != Format::Own && Zip::begins(item)) verify_zip(item);
  return item;
}

}  // namespace shardkeep
