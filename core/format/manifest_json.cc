#include "format/manifest_json.h"

#include <algorithm>
#include <functional>
#include <limits>
#include <nlohmann/json.hpp>

#include "base/crc32.h"
#include "base/error.h"
#include "format/file_names.h"
#include "geometry/tiling.h"

namespace shardkeep {
namespace {

using Json = nlohmann::json;

constexpr std::size_t kSealBytes = 20;

std::string seal_for(std::string_view body) {
  return R"({"crc32":")" + to_hex(crc32(bytes_of(body)), 8) + R"(",)";
}

/// Equally spaced numbers, three or more, become [first, step, count].
template <typename Number>
Json encode_runs(const std::vector<Number>& numbers) {
  Json runs = Json::array();
  for (std::size_t first = 0; first < numbers.size();) {
    const auto step_after = [&](std::size_t i) { return numbers[i + 1] - numbers[i]; };
    std::size_t last = first;
    while (last + 1 < numbers.size() && step_after(last) == step_after(first)) ++last;
    if (last - first < 2) {
      runs.push_back(numbers[first++]);
    } else {
      runs.push_back({numbers[first], step_after(first), last - first + 1});
      first = last + 1;
    }
  }
  return runs;
}

Json encode_key(const Key& key) {
  if (key.kind == Key::Kind::Text) return key.text;
  if (key.kind == Key::Kind::Integer) return std::stoll(key.text);
  return {{"text", key.text}, {"pickle", key.pickle}};
}

Json encode_node(const Node& node, const std::vector<Node>& nodes) {
  Json json;
  json["kind"] = kind_name(node.kind);
  json["holders"] = node.holders;
  if (node.parent != kNone) json["parent"] = node.parent;
  if (node.parent != kNone && is_container(nodes[node.parent].kind)) {
    json["key"] = encode_key(node.key);
  }
  if (!node.type.empty()) json["type"] = node.type;
  if (node.array != kNone) json["array"] = node.array;
  if (node.dcp_name) json["dcp_name"] = *node.dcp_name;
  return json;
}

Json encode_array(const Array& array) {
  Json json;
  json["dtype"] = array.is_value ? "value" : array.dtype->name;
  json["layout"] = array.layout;
  if (array.rotation != std::vector{0}) json["rotation"] = encode_runs(array.rotation);
  if (array.lane != 0) json["lane"] = array.lane;
  if (!array.opaque_bytes.empty()) json["opaque"] = encode_runs(array.opaque_bytes);
  return json;
}

Json encode_layout(const Layout& layout) {
  Json json{{"shape", layout.shape}, {"holders", encode_runs(layout.holders)}};
  if (layout.pieces.is_grid()) {
    json["cuts"] = Json::array();
    for (const Dims& starts : layout.pieces.cuts()) json["cuts"].push_back(encode_runs(starts));
  } else {
    json["boxes"] = Json::array();
    for (const Box& box : layout.pieces.boxes()) json["boxes"].push_back({box.offsets, box.sizes});
  }
  return json;
}

/// Groups that are each the one before, shifted by the same number, become one entry.
Json encode_groups(const std::vector<Ranks>& groups) {
  Json json = Json::array();
  for (std::size_t first = 0, end = 0; first < groups.size(); first = end) {
    const int shift = first + 1 < groups.size() ? groups[first + 1][0] - groups[first][0] : 0;
    const auto is_shifted = [&](int before, int rank) { return rank == before + shift; };
    end = first + 1;
    while (end < groups.size() && std::ranges::equal(groups[end - 1], groups[end], is_shifted)) {
      ++end;
    }
    if (end - first < 3) {
      end = first + 1;
      json.push_back(encode_runs(groups[first]));
    } else {
      json.push_back({{"first", encode_runs(groups[first])}, {"shift", shift}, {"count", end - first}});
    }
  }
  return json;
}

Json encode_files(const std::vector<DataFile>& files, int lanes) {
  const auto column = [&](auto field) {
    Dims numbers;
    for (const DataFile& file : files) numbers.push_back(std::invoke(field, file));
    return encode_runs(numbers);
  };
  const auto stream = [&](const DataFile& file) {
    return (std::int64_t{file.stream.rank} * lanes) + file.stream.lane;
  };
  return {{"streams", column(stream)},
          {"sizes", column(&DataFile::size)},
          {"index_offsets", column(&DataFile::index_offset)},
          {"index_crcs", column(&DataFile::index_crc)}};
}

Json encode_each(const auto& items, auto encode) {
  Json json = Json::array();
  for (const auto& item : items) json.push_back(encode(item));
  return json;
}

void require(bool holds, const char* what) {
  if (!holds) fail_damaged("the manifest has an invalid ", what);
}

/// A number in [low, end).
template <typename Number = int>
Number number_in(const Json& json, std::int64_t low, std::int64_t end, const char* what) {
  require(json.is_number_integer(), what);
  const auto number = json.get<std::int64_t>();
  require(low <= number && number < end, what);
  return static_cast<Number>(number);
}

const Json& list_in(const Json& json, const char* name) {
  const Json& list = json.at(name);
  require(list.is_array(), name);
  return list;
}

template <typename T>
bool is_ascending(const std::vector<T>& items) {
  return std::ranges::adjacent_find(items, std::greater_equal{}) == items.end();
}

void require_readable(const Json& json) {
  const int version = number_in(json.at("format"), 1, std::numeric_limits<int>::max(), "format");
  if (version > kFormatVersion) {
    fail("it has format ", version, ", and this shardkeep reads formats up to ", kFormatVersion,
         "; upgrade shardkeep");
  }
  const auto features = json.at("required_features").get<std::vector<std::string>>();
  if (!features.empty()) {
    fail("it needs features that this shardkeep lacks (", short_list(features),
         "); upgrade shardkeep");
  }
}

/// Reads each list after the lists that it refers to.
class ManifestReader {
 public:
  Manifest read(const Json& json) {
    require_readable(json);
    out_.id = json.at("id");
    require(is_save_id(out_.id), "id");
    out_.world_size = number_in(json.at("world_size"), 1, limits::kRanks + 1, "world size");
    out_.lanes = number_in(json.at("lanes"), 1, limits::kRanks, "number of lanes");
    out_.block_bytes = number_in(json.at("block_bytes"), 16, limits::kGiB, "block size");
    require(out_.block_bytes % 16 == 0, "block size");
    out_.flat_names = json.at("flat_names");
    out_.replaces = json.at("replaces");
    if (json.contains("copies"))
      out_.copies = number_in(json["copies"], 1, limits::kRanks, "copies");
    if (json.contains("step")) {
      constexpr auto kEnd = std::numeric_limits<std::int64_t>::max();
      StepLabel& label = out_.label.emplace();
      label.step = number_in<std::int64_t>(json["step"], 0, kEnd, "step");
      if (json.contains("metric")) label.metric = json["metric"].get<double>();
    }
    for (const Json& item : list_in(json, "groups")) add_groups(item);
    for (const Json& item : list_in(json, "layouts")) out_.layouts.push_back(layout(item));
    for (const Json& item : list_in(json, "arrays")) out_.arrays.push_back(array(item));
    add_files(json.at("files"));
    for (const Json& item : list_in(json, "nodes")) out_.nodes.push_back(node(item));
    require(!out_.nodes.empty(), "tree");
    for (std::size_t i = 0; i < out_.nodes.size(); ++i) {
      require(!has_versions(out_.nodes[i].kind) || has_child_[i], "tree");
    }
    return std::move(out_);
  }

 private:
  static constexpr std::int64_t kNumbersPerObject = 8;  // by the memory that one takes

  void spend(std::int64_t numbers) {
    require(numbers <= room_, "size");
    room_ -= numbers;
  }

  template <typename Number>
  std::vector<Number> runs(const Json& json, std::int64_t end, const char* what) {
    require(json.is_array(), what);
    std::vector<Number> numbers;
    for (const Json& item : json) {
      const bool is_run = item.is_array();
      auto number = number_in<std::int64_t>(is_run ? item.at(0) : item, 0, end, what);
      const auto step = is_run ? number_in<std::int64_t>(item.at(1), -end, end, what) : 0;
      const int count = is_run ? number_in(item.at(2), 1, limits::kManifestNumbers, what) : 1;
      spend(count);
      for (int i = 0; i < count; ++i, number += step) {
        require(0 <= number && number < end, what);
        numbers.push_back(static_cast<Number>(number));
      }
    }
    return numbers;
  }

  static Dims dims(const Json& json) {
    require(json.is_array(), "shape");
    Dims numbers;
    for (const Json& item : json) {
      numbers.push_back(number_in<std::int64_t>(item, 0, limits::kTensorBytes, "shape"));
    }
    return numbers;
  }

  void add_groups(const Json& json) {
    constexpr const char* kWhat = "group of ranks";
    const int world = out_.world_size;
    const bool is_series = json.is_object();
    Ranks ranks = runs<int>(is_series ? json.at("first") : json, world, kWhat);
    require(!ranks.empty() && is_ascending(ranks), kWhat);
    const int shift = is_series ? number_in(json.at("shift"), -world, world, kWhat) : 0;
    const int count = is_series ? number_in(json.at("count"), 1, world + 1, kWhat) : 1;
    spend(count * (std::ssize(ranks) + kNumbersPerObject));
    for (int i = 0; i < count; ++i) {
      require(0 <= ranks.front() && ranks.back() < world, kWhat);
      out_.groups.push_back(ranks);
      for (int& rank : ranks) rank += shift;
    }
  }

  Pieces grid(const Json& json, const Dims& shape, std::int64_t pieces) {
    require(json.size() == shape.size(), "list of cuts");
    std::vector<Dims> cuts;
    std::int64_t cells = 1;
    for (const Json& axis : json) {
      cuts.push_back(runs<std::int64_t>(axis, shape[cuts.size()], "cut"));
      require(!cuts.back().empty() && cuts.back().front() == 0 && is_ascending(cuts.back()), "cut");
      cells *= std::ssize(cuts.back());
    }
    require(cells == pieces, "list of cuts");
    return Pieces::grid(shape, std::move(cuts));
  }

  Layout layout(const Json& json) {
    Layout layout;
    layout.shape = dims(json.at("shape"));
    require(is_valid_shape(layout.shape), "shape");
    layout.holders = runs<int>(json.at("holders"), std::ssize(out_.groups), "holder");
    if (json.contains("cuts")) {
      layout.pieces = grid(list_in(json, "cuts"), layout.shape, std::ssize(layout.holders));
      return layout;
    }
    std::vector<Box> boxes;
    for (const Json& box : list_in(json, "boxes")) {
      boxes.push_back({dims(box.at(0)), dims(box.at(1))});
      require(lies_within(boxes.back(), layout.shape) && !boxes.back().empty(), "box");
    }
    require(boxes.size() == layout.holders.size() && is_ascending(boxes) &&
                !find_tiling_fault(Box::whole(layout.shape), boxes),
            "list of boxes");
    layout.pieces = Pieces::of(layout.shape, std::move(boxes));
    return layout;
  }

  Array array(const Json& json) {
    Array array;
    const auto& dtype = json.at("dtype").get_ref<const std::string&>();
    array.is_value = dtype == "value";
    array.dtype = &dtype_named(array.is_value ? "uint8" : dtype);
    array.layout = number_in(json.at("layout"), 0, std::ssize(out_.layouts), "layout");
    if (json.contains("rotation")) {
      array.rotation = runs<int>(json["rotation"], out_.world_size, "rotation");
      require(!array.rotation.empty(), "rotation");
    }
    if (json.contains("lane")) array.lane = number_in(json["lane"], 0, out_.lanes, "lane");
    const Layout& layout = out_.layouts[array.layout];
    require(!array.is_value || (layout.shape.size() == 1 && layout.pieces.size() == 1 &&
                                layout.shape.front() <= limits::kValueBytes),
            "value");
    if (json.contains("opaque")) {
      array.opaque_bytes = runs<std::int64_t>(json["opaque"], limits::kTensorBytes, "opaque size");
      require(!array.is_value && array.opaque_bytes.size() == layout.holders.size(), "opaque size");
    }
    return array;
  }

  void add_files(const Json& json) {
    const auto column = [&](const char* name, std::int64_t end) {
      return runs<std::int64_t>(json.at(name), end, "list of files");
    };
    const int lanes = out_.lanes;
    const Dims streams = column("streams", std::int64_t{out_.world_size} * lanes);
    const Dims sizes = column("sizes", limits::kTensorBytes);
    const Dims offsets = column("index_offsets", limits::kTensorBytes);
    const Dims crcs = column("index_crcs", std::int64_t{1} << 32);
    const std::size_t count = streams.size();
    require(is_ascending(streams) && sizes.size() == count && offsets.size() == count &&
                crcs.size() == count && std::ranges::equal(offsets, sizes, std::less_equal{}),
            "list of files");
    spend(std::ssize(streams) * kNumbersPerObject);
    out_.files.reserve(count);
    for (std::size_t i = 0; i < count; ++i) {
      const Stream stream{static_cast<int>(streams[i] / lanes), static_cast<int>(streams[i] % lanes)};
      out_.files.push_back({stream, sizes[i], offsets[i], static_cast<std::uint32_t>(crcs[i])});
    }
  }

  static Key key(const Json& json) {
    if (json.is_string()) return {Key::Kind::Text, json, ""};
    if (json.is_object()) return {Key::Kind::Pickled, json.at("text"), json.at("pickle")};
    require(json.is_number_integer(), "key");
    return {Key::Kind::Integer, std::to_string(json.get<std::int64_t>()), ""};
  }

  Node node(const Json& json) {
    Node node;
    node.kind = kind_named(json.at("kind").get_ref<const std::string&>());
    node.holders = number_in(json.at("holders"), 0, std::ssize(out_.groups), "holder");
    node.type = json.value("type", "");
    if (json.contains("dcp_name")) node.dcp_name = json["dcp_name"].get<std::string>();
    if (is_leaf(node.kind) || node.dcp_name || json.contains("array")) {
      node.array = number_in(json.at("array"), 0, std::ssize(out_.arrays), "array");
      require(out_.arrays[node.array].is_value == (node.kind != NodeKind::Tensor), "array");
    }
    if (!out_.nodes.empty()) {
      node.parent = number_in(json.at("parent"), 0, std::ssize(out_.nodes), "parent");
      const NodeKind parent_kind = out_.nodes[node.parent].kind;
      // A level of the state can take two nodes: its versions, and one version.
      require(!is_leaf(parent_kind) && depth_[node.parent] <= 2 * limits::kNesting, "parent");
      if (is_container(parent_kind)) node.key = key(json.at("key"));
      has_child_[node.parent] = true;
    }
    depth_.push_back(node.parent == kNone ? 0 : depth_[node.parent] + 1);
    has_child_.push_back(false);
    return node;
  }

  Manifest out_;
  std::vector<int> depth_;
  std::vector<bool> has_child_;
  std::int64_t room_ = limits::kManifestNumbers;
};

}  // namespace

std::string encode_manifest(const Manifest& manifest, const std::vector<DataFile>& files) {
  Json json{{"format", kFormatVersion},
            {"required_features", Json::array()},
            {"id", manifest.id},
            {"world_size", manifest.world_size},
            {"lanes", manifest.lanes},
            {"block_bytes", manifest.block_bytes},
            {"flat_names", manifest.flat_names},
            {"replaces", manifest.replaces}};
  if (manifest.copies > 1) json["copies"] = manifest.copies;
  if (const auto& label = manifest.label) {
    json["step"] = label->step;
    if (label->metric) json["metric"] = *label->metric;
  }
  json["groups"] = encode_groups(manifest.groups);
  json["layouts"] = encode_each(manifest.layouts, encode_layout);
  json["arrays"] = encode_each(manifest.arrays, encode_array);
  json["files"] = encode_files(files, manifest.lanes);
  json["nodes"] = encode_each(manifest.nodes,
                              [&](const Node& node) { return encode_node(node, manifest.nodes); });
  const std::string body = json.dump().substr(1) + "\n";  // the seal opens the object
  if (std::ssize(body) > limits::kManifestBytes - std::int64_t{kSealBytes}) {
    fail("the state has too many entries: its manifest would pass ", limits::kManifestBytes,
         " bytes; put large collections of small values in arrays");
  }
  return seal_for(body) + body;
}

bool is_whole_manifest(std::string_view text) {
  return text.size() > kSealBytes && text.starts_with(seal_for(text.substr(kSealBytes)));
}

Manifest decode_manifest(std::string_view text) {
  require(is_whole_manifest(text), "checksum");
  try {
    return ManifestReader().read(Json::parse(text));
  } catch (const Json::exception& error) {
    fail_damaged("the manifest is malformed: ", error.what());
  }
}

}  // namespace shardkeep
