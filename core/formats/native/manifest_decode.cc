// Reads a manifest from JSON, and checks every number, reference and limit on the way.
#include <algorithm>
#include <limits>
#include <numeric>

#include "base/budget.h"
#include "base/bytes.h"
#include "base/error.h"
#include "formats/json_bounds.h"
#include "formats/native/json_lists.h"
#include "formats/native/manifest_json.h"
#include "geometry/tiling.h"
#include "manifest/file_names.h"
#include "manifest/tree_budget.h"

namespace shardkeep {
namespace {

using json_lists::int_in;
using json_lists::Json;
using json_lists::length_of_runs;
using json_lists::list_in;
using json_lists::number_in;
using json_lists::require;

/// What a holder set or a file counts as against the limit on numbers: roughly its memory.
constexpr std::int64_t kNumbersPerObject = 8;

template <typename T>
bool is_ascending(const std::vector<T>& items) {
  return std::ranges::adjacent_find(items, std::greater_equal{}) == items.end();
}

/// Throws if the manifest needs a later version of shardkeep.
void require_readable(const Json& json) {
  const int version = int_in(json.at("format"), 1, std::numeric_limits<int>::max(), "format");
  if (version > kFormatVersion) {
    fail(ErrorCode::Unsupported, "it has format ", version,
         ", and this shardkeep reads formats up to ", kFormatVersion, "; upgrade shardkeep");
  }
  auto features = json.at("required_features").get<std::vector<std::string>>();
  const bool has_stable_files = std::erase(features, kStableFilesFeature) > 0;
  if (!features.empty()) {
    fail(ErrorCode::Unsupported, "it needs features that this shardkeep lacks (",
         short_list(features), "); upgrade shardkeep");
  }
  require(has_stable_files == json.contains("stable_arrays"), "list of features");
}

ManifestSummary read_summary(const Json& json) {
  ManifestSummary summary{.label = {},
                          .is_converted = json.value("converted", false),
                          .marks_cleanup = json.value("marks_cleanup", false)};
  if (!json.contains("step")) return summary;
  StepLabel& label = summary.label.emplace();
  label.step = number_in(json["step"], 0, std::numeric_limits<std::int64_t>::max(), "step");
  if (json.contains("metric")) label.metric = json["metric"].get<double>();
  label.ranking = ranking_named(json.value("best", ""));
  // The first release saved below an existing step only after going back.
  label.abandons_higher_steps = json.value("abandons", true);
  label.original_id = json.value("original_id", "");
  require(label.original_id.empty() || is_save_id(label.original_id), "id");
  return summary;
}

/// Runs `read` on a manifest's JSON, of which only the fields that pass `filter` are built.
auto read_json(std::string_view text, const Json::parser_callback_t& filter, auto read) {
  require(is_whole_manifest(text), "checksum");
  try {
    return read(Json::parse(bounded_json(text), filter));
  } catch (const Json::exception& error) {
    fail_damaged("the manifest is malformed: ", error.what());
  }
}

Dims read_dims(const Json& json) {
  require(json.is_array(), "shape");
  require_within(std::ssize(json), limits::kDimensions, "dimensions");
  Dims numbers;
  for (const Json& item : json)
    numbers.push_back(number_in(item, 0, limits::kTensorBytes, "shape"));
  return numbers;
}

Key read_key(const Json& json) {
  if (json.is_string()) return Key::of(json.get<std::string>());
  if (json.is_object())
    return {.kind = Key::Kind::Pickled, .text = json.at("text"), .pickle = json.at("pickle")};
  require(json.is_number_integer(), "key");
  return Key::of(json.get<std::int64_t>());
}

/// The pieces of a layout that lists its boxes, which must tile the shape.
Pieces listed_pieces(const Json& json, const Dims& shape) {
  std::vector<Box> boxes;
  for (const Json& box : json) {
    boxes.push_back({.offsets = read_dims(box.at(0)), .sizes = read_dims(box.at(1))});
    require(lies_within(boxes.back(), shape) && !boxes.back().empty(), "box");
  }
  require(is_ascending(boxes) && !find_tiling_fault(Box::whole(shape), boxes), "list of boxes");
  return Pieces::of(shape, std::move(boxes));
}

/// Decodes one manifest. Each table is read after those that it refers to.
class ManifestReader {
 public:
  Manifest read(const Json& json) {
    require_readable(json);
    read_fields(json);
    for (const Json& item : list_in(json, "groups")) add_holder_sets(item);
    for (const Json& item : list_in(json, "layouts")) add_layout(item);
    add_arrays(json.at("arrays"));
    add_files(json.at("files"));
    add_nodes(json.at("nodes"));
    name_nodes(list_in(json.at("nodes"), "dcp_names"));
    return std::move(out_);
  }

 private:
  /// Reads all that is no table.
  void read_fields(const Json& json) {
    out_.id = json.at("id");
    require(is_save_id(out_.id), "id");
    out_.world_size =
        int_in(json.at("world_size"), 1, std::numeric_limits<int>::max(), "world size");
    require_within(out_.world_size, limits::kRanks, "ranks");
    out_.lanes = int_in(json.at("lanes"), 1, limits::kRanks, "number of lanes");
    if (json.contains("stable_arrays")) {
      out_.stable_arrays = int_in(json["stable_arrays"], 1, limits::kPieces, "stable_arrays");
      out_.stable_lanes = int_in(json.at("stable_lanes"), 1, limits::kRanks, "stable_lanes");
    }
    out_.block_bytes = number_in(json.at("block_bytes"), 16, limits::kGiB, "block size");
    require(out_.block_bytes % 16 == 0, "block size");
    out_.flat_names = json.at("flat_names");
    out_.replaces = json.at("replaces");
    if (json.contains("copies")) out_.copies = int_in(json["copies"], 1, limits::kRanks, "copies");
    if (json.contains("storage_meta")) {
      const Json& meta = json["storage_meta"];
      out_.storage_meta = StorageMeta{.checkpoint_id = meta.at("checkpoint_id"),
                                      .is_path = meta.at("is_path"),
                                      .save_id = meta.at("save_id"),
                                      .modules = meta.at("modules")};
    }
    ManifestSummary summary = read_summary(json);
    out_.label = std::move(summary.label);
    out_.is_converted = summary.is_converted;
  }

  /// Expands a column of text. The result borrows from `json`.
  std::vector<std::string_view> words(const Json& json, const char* what) {
    const Json& distinct = list_in(json, "words");
    require_few_entries(length_of_runs(json.at("uses"), what));
    std::vector<std::string_view> all;
    for (const std::int64_t use : lists_.runs(json.at("uses"), 0, std::ssize(distinct), what)) {
      all.emplace_back(distinct[use].get_ref<const std::string&>());
    }
    return all;
  }

  /// Adds an entry of "groups": one holder set, or a series of them.
  void add_holder_sets(const Json& json) {
    constexpr const char* kWhat = "group of ranks";
    const int world = out_.world_size;
    const bool is_series = json.is_object();
    const Json& first = is_series ? json.at("first") : json;
    require(length_of_runs(first, kWhat) <= world, kWhat);
    Ranks ranks = lists_.int_runs(first, world, kWhat);
    require(!ranks.empty() && is_ascending(ranks), kWhat);
    const int shift = is_series ? int_in(json.at("shift"), -world, world, kWhat) : 0;
    const int count = is_series ? int_in(json.at("count"), 1, world + 1, kWhat) : 1;
    lists_.spend(count * (std::ssize(ranks) + kNumbersPerObject));
    for (int i = 0; i < count; ++i) {
      require(0 <= ranks.front() && ranks.back() < world, kWhat);
      out_.holder_sets.push_back(ranks);
      for (int& rank : ranks) rank += shift;
    }
  }

  /// The pieces of a layout that has cuts, which must make `pieces` cells.
  Pieces grid(const Json& json, const Dims& shape, std::int64_t pieces) {
    require(json.size() == shape.size(), "list of cuts");
    std::vector<RunList> cuts;
    std::int64_t cells = 1;
    for (const Json& axis : json) {
      const RunList& starts =
          cuts.emplace_back(lists_.run_list(axis, 0, shape[cuts.size()], "cut"));
      require(starts.size() > 0 && starts[0] == 0 && starts.is_ascending(), "cut");
      cells *= starts.size();
    }
    require(cells == pieces, "list of cuts");
    return Pieces::grid(shape, std::move(cuts));
  }

  void add_layout(const Json& json) {
    Layout& layout = out_.layouts.emplace_back();
    layout.shape = read_dims(json.at("shape"));
    require(is_valid_shape(layout.shape), "shape");
    layout.holders = lists_.run_list(json.at("holders"), 0, std::ssize(out_.holder_sets), "holder");
    if (json.contains("boxes")) {
      layout.pieces = listed_pieces(list_in(json, "boxes"), layout.shape);
    } else if (json.contains("cuts")) {
      layout.pieces = grid(list_in(json, "cuts"), layout.shape, layout.holders.size());
    } else {
      require(std::ranges::count(layout.shape, 0) == 0, "shape");
      layout.pieces = Pieces::grid(layout.shape, std::vector(layout.shape.size(), RunList{0}));
    }
    require(layout.pieces.size() == layout.holders.size(), "list of holders");
  }

  void add_arrays(const Json& json) {
    const auto dtypes = words(json.at("dtype"), "dtype");
    const std::size_t count = dtypes.size();
    const Dims layouts = lists_.column(json, "layout", count, 0, std::ssize(out_.layouts));
    const Dims lanes = lists_.column(json, "lane", count, 0, out_.all_lanes());
    require(std::cmp_less_equal(out_.stable_arrays, count), "stable_arrays");
    const Dims lengths = lists_.column(json, "rotation_length", count, 1, limits::kManifestNumbers);
    const Dims rotations = lists_.column(
        json, "rotations", std::reduce(lengths.begin(), lengths.end()), 0, out_.world_size);
    Budget pieces(limits::kPieces, "pieces");
    Budget bytes(limits::kTensorBytes, "bytes in a checkpoint");
    auto rotation = rotations.begin();
    out_.arrays.reserve(count);
    for (std::size_t i = 0; i < count; rotation += lengths[i++]) {
      const bool is_value = dtypes[i] == "value";
      const Layout& layout = out_.layouts[layouts[i]];
      require(!is_value || (layout.shape.size() == 1 && layout.pieces.size() == 1), "value");
      if (is_value)
        require_within(layout.shape.front(), limits::kValueBytes, "bytes in a pickled value");
      out_.arrays.push_back({.dtype = &dtype_named(is_value ? "uint8" : dtypes[i]),
                             .is_value = is_value,
                             .layout = static_cast<int>(layouts[i]),
                             .rotation = {rotation, rotation + lengths[i]},
                             .lane = static_cast<int>(lanes[i])});
      pieces.spend(layout.pieces.size());
      bytes.spend(Box::whole(layout.shape).elements() * out_.arrays.back().dtype->size);
    }
    for (const Json& item : list_in(json, "opaque")) {
      Array& array = out_.arrays[number_in(item.at(0), 0, std::ssize(out_.arrays), "array")];
      array.opaque_bytes = lists_.runs(item.at(1), 0, limits::kTensorBytes, "opaque size");
      require(!array.is_value &&
                  std::ssize(array.opaque_bytes) == out_.layouts[array.layout].holders.size(),
              "opaque size");
      for (const std::int64_t size : array.opaque_bytes) bytes.spend(size);
    }
  }

  void add_files(const Json& json) {
    const int lanes = out_.all_lanes();
    lists_.spend(length_of_runs(json.at("stream"), "stream") * kNumbersPerObject);
    const Dims streams =
        lists_.runs(json.at("stream"), 0, std::int64_t{out_.world_size} * lanes, "stream");
    require(is_ascending(streams), "order of files");
    const std::size_t count = streams.size();
    const Dims sizes = lists_.column(json, "size", count, 0, limits::kTensorBytes);
    const Dims index_sizes = lists_.column(json, "index_size", count, 0, limits::kTensorBytes);
    const Dims crcs = lists_.column(json, "index_crc", count, 0, std::int64_t{1} << 32);
    out_.has_file_crcs = json.contains("crc");
    const Dims file_crcs = out_.has_file_crcs
                               ? lists_.column(json, "crc", count, 0, std::int64_t{1} << 32)
                               : Dims(count);
    out_.files.reserve(count);
    for (std::size_t i = 0; i < count; ++i) {
      require(index_sizes[i] <= sizes[i], "index_size");
      require_within(index_sizes[i], limits::kFileIndexBytes, "bytes in the index of a data file");
      out_.files.push_back({.stream = {.rank = static_cast<int>(streams[i] / lanes),
                                       .lane = static_cast<int>(streams[i] % lanes)},
                            .size = sizes[i],
                            .index_offset = sizes[i] - index_sizes[i],
                            .index_crc = static_cast<std::uint32_t>(crcs[i]),
                            .crc = static_cast<std::uint32_t>(file_crcs[i])});
    }
    if (!json.contains("content")) return;
    for (const Json& item : list_in(json, "content")) {
      const auto content = Fingerprint::from_hex(item.at(1).get_ref<const std::string&>());
      require(content.has_value(), "content");
      out_.files[number_in(item.at(0), 0, std::ssize(out_.files), "content")].content = content;
    }
  }

  void add_nodes(const Json& json) {
    const Json& keys = list_in(json, "key");
    const std::size_t count = keys.size();
    const auto kinds = words(json.at("kind"), "kind");
    const auto types = words(json.at("type"), "type");
    const auto notes =
        json.contains("note") ? words(json["note"], "note") : std::vector<std::string_view>(count);
    require(count > 0 && kinds.size() == count && types.size() == count && notes.size() == count,
            "tree");
    const Dims parents = lists_.column(json, "parent", count, kNone, std::ssize(keys));
    const Dims holders = lists_.column(json, "holders", count, 0, std::ssize(out_.holder_sets));
    const Dims arrays = lists_.column(json, "array", count, kNone, std::ssize(out_.arrays));
    TreeBudget budget;
    std::vector<int> depths(count);
    std::vector<bool> has_child(count);
    out_.nodes.reserve(count);
    for (int i = 0; i < std::ssize(keys); ++i) {
      Node& node = out_.nodes.emplace_back();
      node.parent = static_cast<int>(parents[i]);
      node.kind = kind_named(kinds[i]);
      node.type = types[i];
      node.array = static_cast<int>(arrays[i]);
      node.holders = static_cast<int>(holders[i]);
      node.note = notes[i];
      // A leaf has an array. On any node but a tensor, an array is a value.
      require(node.array == kNone
                  ? !is_leaf(node.kind)
                  : out_.arrays[node.array].is_value == (node.kind != NodeKind::Tensor),
              "array");
      require(node.parent < i && (i == 0 || node.parent != kNone), "parent");
      if (i == 0) {
        budget.add(node);
        continue;
      }
      const NodeKind parent_kind = out_.nodes[node.parent].kind;
      require(!is_leaf(parent_kind), "parent");
      // A level of the state can take two nodes: its versions, and one version.
      require_within(ceil_div(depths[node.parent], 2), limits::kNesting, "levels of nesting");
      if (is_container(parent_kind)) node.key = read_key(keys[i]);
      require(parent_kind == NodeKind::Mapping || has_versions(parent_kind) || node.key.is_index(),
              "key");
      budget.add(node);
      depths[i] = depths[node.parent] + 1;
      has_child[node.parent] = true;
    }
    for (std::size_t i = 0; i < count; ++i) {
      require(!has_versions(out_.nodes[i].kind) || has_child[i], "tree");
    }
  }

  /// Gives each leaf its usual DCP name, and then applies the stored exceptions.
  void name_nodes(const Json& exceptions) {
    std::vector<Node>& nodes = out_.nodes;
    DottedNames dotted(nodes);
    for (int i = 0; i < std::ssize(nodes); ++i) {
      if (is_leaf(nodes[i].kind)) nodes[i].dcp_name = dotted.of(i);
    }
    for (const Json& item : exceptions) {
      Node& node = nodes[number_in(item.at(0), 0, std::ssize(nodes), "node")];
      node.dcp_name.reset();
      if (!item.at(1).is_null()) node.dcp_name = item[1].get<std::string>();
      require(!node.dcp_name || node.array != kNone, "array");
    }
  }

  Manifest out_;
  json_lists::Expander lists_;
};

}  // namespace

ManifestSummary summarize_manifest(std::string_view text) {
  const auto skips_tables = [](int depth, Json::parse_event_t event, const Json& key) {
    const bool is_field = depth == 1 && event == Json::parse_event_t::key;
    return !is_field || (key != "groups" && key != "layouts" && key != "arrays" && key != "files" &&
                         key != "nodes");
  };
  return read_json(text, skips_tables, [](const Json& json) {
    require_readable(json);
    return read_summary(json);
  });
}

Manifest decode_manifest(std::string_view text) {
  return read_json(text, nullptr, [](const Json& json) { return ManifestReader().read(json); });
}

}  // namespace shardkeep
