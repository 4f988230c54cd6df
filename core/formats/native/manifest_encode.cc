// Writes a manifest as JSON. Its large tables are stored by column, as run lists.
#include <algorithm>
#include <array>
#include <map>

#include "base/crc32.h"
#include "base/error.h"
#include "formats/native/json_lists.h"
#include "formats/native/manifest_json.h"

namespace shardkeep {
namespace {

using json_lists::encode_column;
using json_lists::encode_runs;
using json_lists::Json;

/// The values of the field `best`, from Ranking::Default on.
constexpr std::array<std::string_view, 3> kRankingNames{"default", "min", "max"};

constexpr std::size_t kSealBytes = 20;

/// The "seal" that opens a manifest: the start of a JSON object, with the CRC-32 of all the rest.
std::string seal_for(std::string_view body) {
  return R"({"crc32":")" + to_hex(crc32(bytes_of(body)), 8) + R"(",)";
}

Json encode_ints(const std::vector<int>& numbers) {
  return encode_column(numbers, std::identity{});
}

/// A column of text in dictionary encoding: the distinct words, and the position of each item's.
Json encode_words(const auto& items, auto word_of) {
  std::map<std::string_view, int> positions;
  Json words = Json::array();
  Json uses = encode_column(items, [&](const auto& item) {
    const auto [entry, is_new] = positions.try_emplace(word_of(item), positions.size());
    if (is_new) words.push_back(entry->first);
    return entry->second;
  });
  return {{"words", std::move(words)}, {"uses", std::move(uses)}};
}

/// Three or more holder sets that are each the one before, shifted alike, become one entry.
Json encode_holder_sets(const std::vector<Ranks>& sets) {
  Json json = Json::array();
  for (std::size_t first = 0, end = 0; first < sets.size(); first = end) {
    const int shift = first + 1 < sets.size() ? sets[first + 1][0] - sets[first][0] : 0;
    const auto is_shifted = [&](int before, int rank) { return rank == before + shift; };
    end = first + 1;
    while (end < sets.size() && std::ranges::equal(sets[end - 1], sets[end], is_shifted)) ++end;
    if (end - first < 3) {
      end = first + 1;
      json.push_back(encode_ints(sets[first]));
    } else {
      json.push_back(
          {{"first", encode_ints(sets[first])}, {"shift", shift}, {"count", end - first}});
    }
  }
  return json;
}

Json encode_layouts(const std::vector<Layout>& layouts) {
  Json all = Json::array();
  for (const Layout& layout : layouts) {
    Json& json = all.emplace_back();
    json["shape"] = layout.shape;
    json["holders"] = encode_runs(layout.holders);
    if (!layout.pieces.is_grid()) {
      Json& boxes = json["boxes"] = Json::array();
      for (const Box& box : layout.pieces.boxes()) boxes.push_back({box.offsets, box.sizes});
    } else if (layout.pieces.size() > 1) {
      for (const RunList& starts : layout.pieces.cuts())
        json["cuts"].push_back(encode_runs(starts));
    }
  }
  return all;
}

Json encode_arrays(const std::vector<Array>& arrays) {
  Json json;
  json["dtype"] = encode_words(arrays, [](const Array& array) {
    return array.is_value ? std::string_view("value") : array.dtype->name;
  });
  json["layout"] = encode_column(arrays, &Array::layout);
  json["lane"] = encode_column(arrays, &Array::lane);
  json["rotation_length"] =
      encode_column(arrays, [](const Array& array) { return std::ssize(array.rotation); });
  RunList rotations;
  Json& opaque = json["opaque"] = Json::array();
  for (std::size_t i = 0; i < arrays.size(); ++i) {
    for (const int turn : arrays[i].rotation) rotations.push_back(turn);
    if (!arrays[i].opaque_bytes.empty())
      opaque.push_back({i, encode_runs(RunList::of(arrays[i].opaque_bytes))});
  }
  json["rotations"] = encode_runs(rotations);
  return json;
}

Json encode_files(const Manifest& manifest, const std::vector<DataFile>& files) {
  const std::int64_t lanes = manifest.all_lanes();
  Json json;
  json["stream"] = encode_column(
      files, [&](const DataFile& file) { return (file.stream.rank * lanes) + file.stream.lane; });
  json["size"] = encode_column(files, &DataFile::size);
  json["index_size"] =
      encode_column(files, [](const DataFile& file) { return file.size - file.index_offset; });
  json["index_crc"] = encode_column(files, &DataFile::index_crc);
  if (manifest.has_file_crcs) json["crc"] = encode_column(files, &DataFile::crc);
  for (std::size_t i = 0; i < files.size(); ++i) {
    if (const auto& content = files[i].content) json["content"].push_back({i, content->hex()});
  }
  return json;
}

Json encode_key(const Key& key) {
  if (key.kind == Key::Kind::Text) return key.text;
  if (key.kind == Key::Kind::Integer) return std::stoll(key.text);
  return {{"text", key.text}, {"pickle", key.pickle}};
}

Json encode_nodes(const std::vector<Node>& nodes) {
  Json json;
  json["kind"] = encode_words(nodes, [](const Node& node) { return kind_name(node.kind); });
  json["type"] = encode_words(nodes, [](const Node& node) { return std::string_view(node.type); });
  if (std::ranges::any_of(nodes, [](const Node& node) { return !node.note.empty(); })) {
    json["note"] =
        encode_words(nodes, [](const Node& node) { return std::string_view(node.note); });
  }
  json["parent"] = encode_column(nodes, &Node::parent);
  json["holders"] = encode_column(nodes, &Node::holders);
  json["array"] = encode_column(nodes, &Node::array);
  Json& keys = json["key"] = Json::array();
  for (const Node& node : nodes) {
    const bool has_key = node.parent != kNone && is_container(nodes[node.parent].kind);
    keys.push_back(has_key ? encode_key(node.key) : Json());
  }
  return json;
}

/// Only the DCP names that differ from the usual are stored.
Json encode_dcp_names(const std::vector<Node>& nodes) {
  Json names = Json::array();
  DottedNames dotted(nodes);
  for (int i = 0; i < std::ssize(nodes); ++i) {
    const std::optional<std::string>& name = nodes[i].dcp_name;
    const bool is_usual = is_leaf(nodes[i].kind) ? name == dotted.of(i) : !name;
    if (!is_usual) names.push_back({i, name ? Json(*name) : Json()});
  }
  return names;
}

std::string encode_with(const Manifest& manifest, const std::vector<DataFile>& files,
                        Json dcp_names) {
  Json json{{"format", kFormatVersion},
            {"required_features", Json::array()},
            {"id", manifest.id},
            {"world_size", manifest.world_size},
            {"lanes", manifest.lanes},
            {"block_bytes", manifest.block_bytes},
            {"flat_names", manifest.flat_names},
            {"replaces", manifest.replaces},
            {"marks_cleanup", true}};
  if (manifest.stable_arrays > 0) {
    json["required_features"].push_back(kStableFilesFeature);
    json["stable_arrays"] = manifest.stable_arrays;
    json["stable_lanes"] = manifest.stable_lanes;
  }
  if (manifest.is_converted) json["converted"] = true;
  if (manifest.copies > 1) json["copies"] = manifest.copies;
  if (const auto& label = manifest.label) {
    json["step"] = label->step;
    if (label->metric) json["metric"] = *label->metric;
    if (label->ranking != Ranking::Unrecorded) json["best"] = ranking_name(label->ranking);
    json["abandons"] = label->abandons_higher_steps;
    if (!label->original_id.empty()) json["original_id"] = label->original_id;
  }
  if (const auto& meta = manifest.storage_meta) {
    json["storage_meta"] = {{"checkpoint_id", meta->checkpoint_id},
                            {"is_path", meta->is_path},
                            {"save_id", meta->save_id},
                            {"modules", meta->modules}};
  }
  json["groups"] = encode_holder_sets(manifest.holder_sets);
  json["layouts"] = encode_layouts(manifest.layouts);
  json["arrays"] = encode_arrays(manifest.arrays);
  json["files"] = encode_files(manifest, files);
  json["nodes"] = encode_nodes(manifest.nodes);
  json["nodes"]["dcp_names"] = std::move(dcp_names);
  const std::string body = json.dump().substr(1) + "\n";  // the seal opens the object
  if (std::ssize(body) > limits::kManifestBytes - std::int64_t{kSealBytes}) {
    fail(ErrorCode::Unsupported, "the state has too many entries: its manifest would pass ",
         limits::kManifestBytes, " bytes; put large collections of small values in arrays");
  }
  return seal_for(body) + body;
}

}  // namespace

std::string encode_manifest(const Manifest& manifest, const std::vector<DataFile>& files) {
  return encode_with(manifest, files, encode_dcp_names(manifest.nodes));
}

std::string encode_manifest_without_dcp_names(const Manifest& manifest) {
  return encode_with(manifest, manifest.files, Json::array());
}

std::string_view ranking_name(Ranking ranking) {
  return kRankingNames.at(static_cast<std::size_t>(ranking) - 1);
}

Ranking ranking_named(std::string_view name) {
  const auto* found = std::ranges::find(kRankingNames, name);
  return found == kRankingNames.end() ? Ranking::Unrecorded
                                      : static_cast<Ranking>(1 + found - kRankingNames.begin());
}

bool is_whole_manifest(std::string_view text) {
  return text.size() > kSealBytes && text.starts_with(seal_for(text.substr(kSealBytes)));
}

}  // namespace shardkeep
