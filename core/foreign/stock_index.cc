#include "foreign/stock_index.h"

#include <algorithm>
#include <optional>
#include <unordered_map>

#include "foreign/file_kind.h"
#include "foreign/torch_tensor.h"
#include "format/file_names.h"

namespace shardkeep {
namespace {

using Kind = PickleObject::Kind;

/// What one index says of one key.
struct Entry {
  const DType* dtype = nullptr;  // null for a value, whose one piece has no axes
  Dims shape;
  ManifestBuilder::Pieces pieces;
  std::vector<Key> path;

  [[nodiscard]] bool resembles(const Entry& other) const {
    return dtype == other.dtype && shape == other.shape;
  }
};

bool is_present(const PickleObject* field) { return field != nullptr && field->kind != Kind::None; }

bool is_compressed(const PickleObject& storage) {
  const PickleObject* transforms = storage.find("transform_descriptors");
  if (!is_present(transforms) || transforms->items.empty()) return false;
  for (const PickleObject* transform : transforms->items) {
    if (transform->text == "stream.zstd/1" && transforms->items.size() == 1) continue;
    fail("its data went through the extension ", transform->text,
         "; load it with a FileSystemReader that has that extension");
  }
  return true;
}

const DType& dtype_in(const PickleObject& properties) {
  const bool has_tuple = properties.state != nullptr && properties.state->kind == Kind::Tuple;
  return torch_dtype(has_tuple ? properties.state->item(0) : properties.field("dtype"));
}

/// Empty unless the path is one that flattens to `name`. A planner may keep anything there.
std::vector<Key> path_of(const PickleObject& steps, const std::string& name) {
  std::vector<Key> path;
  std::string joined;
  for (const PickleObject* step : steps.items) {
    path.push_back(step->kind == Kind::Integer ? Key::of(step->number)
                                               : Key::of(std::string(step->text)));
    (joined += path.back().text) += '.';
  }
  if (joined != name + '.' || std::ssize(path) > limits::kNesting) path.clear();
  return path;
}

class IndexMerger {
 public:
  void add(const Header& index, bool is_own) {
    const Pickle pickle(index.bytes);
    const PickleObject& metadata = pickle.root();
    if (metadata.find("state_dict_metadata") == nullptr) fail("it is not an index of stock DCP");
    const Placements placements = read_placements(metadata.field("storage_data"));
    std::unordered_map<std::string_view, const PickleObject*> paths;
    if (const PickleObject* planner_data = metadata.find("planner_data")) {
      for (const auto& [name, path] : planner_data->pairs) paths.emplace(name->text, path);
    }
    for (const auto& [key, described] : metadata.field("state_dict_metadata").pairs) {
      const std::string name = key->string();
      Entry entry = read_entry(name, *described, placements);
      if (paths.contains(name)) entry.path = path_of(*paths[name], name);
      const auto [known, is_new] = versions_.try_emplace(name);
      if (is_new) names_.push_back(name);
      if (is_own) known->second.own = known->second.all.size();
      known->second.all.push_back(std::move(entry));
    }
  }

  Manifest finish() {
    builder_.tree().add({});
    for (const std::string& name : names_) {
      const std::vector<Key> path = versions_[name].all.front().path;
      Entry entry = merge(std::move(versions_[name]));
      if (entry.dtype == nullptr && entry.pieces.empty()) {
        fail_damaged("the index is damaged: it does not say where ", in_quotes(name), " is stored");
      }
      Node leaf = builder_.leaf(
          entry.dtype == nullptr
              ? builder_.add_value(entry.pieces.begin()->second)
              : builder_.add_tensor(name, *entry.dtype, entry.shape, std::move(entry.pieces)));
      leaf.dcp_name = name;
      if (add_leaf(path, leaf) || add_leaf({Key::of(name)}, leaf)) continue;
      fail("its key ", in_quotes(name), " is both an entry and a container of others");
    }
    return builder_.finish();
  }

 private:
  /// By name and offsets.
  using Placements = std::map<std::pair<std::string_view, Dims>, Placement>;
  struct Versions {
    std::vector<Entry> all;
    std::size_t own = 0;
  };

  Placements read_placements(const PickleObject& storage_data) {
    Placements placements;
    for (const auto& [index, storage] : storage_data.pairs) {
      const std::int64_t offset = storage->field("offset").integer();
      const std::int64_t length = storage->field("length").integer();
      if (!lies_within({{offset}, {length}}, {limits::kTensorBytes})) {
        fail_damaged("it is damaged: an item has an impossible place");
      }
      const std::string name = storage->field("relative_path").string();
      require_name_within(name);
      Placement placement{Placement::Form::Unopened,
                          {builder_.use_file(name, offset + length), offset, length}};
      placement.is_compressed = is_compressed(*storage);
      const PickleObject* offsets = index->find("offset");
      placements.emplace(
          std::pair(index->field("fqn").text, is_present(offsets) ? offsets->integers() : Dims{}),
          std::move(placement));
    }
    return placements;
  }

  /// A chunk that was never written is left out, and so shows as a gap.
  static Entry read_entry(const std::string& name, const PickleObject& described,
                          const Placements& placements) {
    Entry entry;
    const auto add_piece = [&](const Box& box) {
      const auto found = placements.find({name, box.offsets});
      if (found != placements.end()) entry.pieces.emplace(box, found->second);
    };
    if (described.find("chunks") == nullptr) {
      add_piece({});
      return entry;
    }
    entry.dtype = &dtype_in(described.field("properties"));
    entry.shape = described.field("size").integers();
    for (const PickleObject* chunk : described.field("chunks").items) {
      const Box box{chunk->field("offsets").integers(), chunk->field("sizes").integers()};
      if (std::ranges::count(box.sizes, 0) > 0) continue;  // its offsets may lie anywhere
      if (!is_valid_shape(entry.shape) || !lies_within(box, entry.shape)) {
        fail_damaged("it is damaged: a chunk of ", in_quotes(name), " lies outside its shape");
      }
      add_piece(box);
    }
    return entry;
  }

  /// Takes chunks in the order of the ranks until there are enough. That passes over the indexes
  /// which an earlier save by more ranks has left behind.
  static Entry merge(Versions versions) {
    if (versions.all.size() == 1) return std::move(versions.all.front());
    const Entry& own = versions.all[versions.own];
    Entry merged{own.dtype, own.shape, {}, {}};
    std::int64_t lacking = is_valid_shape(own.shape) ? Box::whole(own.shape).elements() : 0;
    for (const Entry& entry : versions.all) {
      if (lacking <= 0) break;
      if (!entry.resembles(own)) continue;
      for (const auto& [box, placement] : entry.pieces) {
        const auto preferred = own.pieces.find(box);
        const Placement& chosen = preferred == own.pieces.end() ? placement : preferred->second;
        if (merged.pieces.emplace(box, chosen).second) lacking -= box.elements();
      }
    }
    return merged;
  }

  bool add_leaf(const std::vector<Key>& keys, const Node& leaf) {
    if (keys.empty()) return false;
    std::vector<Node> path(keys.size() - 1);
    for (std::size_t i = 0; i < path.size(); ++i) {
      path[i].key = keys[i];
      if (keys[i + 1].is_index()) path[i].kind = NodeKind::List;
    }
    path.emplace_back(leaf).key = keys.back();
    return builder_.tree().add_path(std::move(path)) != kNone;
  }

  ManifestBuilder builder_{Format::StockDcp};
  std::vector<std::string> names_;
  std::unordered_map<std::string, Versions> versions_;
};

}  // namespace

Manifest read_stock_indexes(const std::vector<Header>& indexes, int rank) {
  IndexMerger merger;
  for (const Header& index : indexes) {
    about_file(index.file, [&] {
      require_no_lfs_pointer(index.bytes);
      merger.add(index, dcp_index_rank(index.file) == rank);
    });
  }
  return merger.finish();
}

}  // namespace shardkeep
