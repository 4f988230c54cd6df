// An index is a pickled Metadata object with three dicts, which are read here as inert data:
//
//   state_dict_metadata  for each flat name, a tensor's dtype, shape and chunks, or a value's mark
//   storage_data         for each chunk or value, the file, offset and length of its item
//   planner_data         for each flat name, the path of keys that it was flattened from
#include "formats/dcp/index_reader.h"

#include <algorithm>
#include <optional>
#include <unordered_map>

#include "base/budget.h"
#include "formats/file_kind.h"
#include "formats/torch/torch_tensor.h"
#include "manifest/file_names.h"
#include "manifest/tree_budget.h"

namespace shardkeep {
namespace {

using Kind = PickleObject::Kind;

/// What one index, or several merged, say of one flat name.
struct Entry {
  const DType* dtype = nullptr;  // null for a value, whose one piece has no axes
  Dims shape = {};
  ManifestBuilder::Placements pieces = {};
  /// The keys that lead to it. Empty if the index gives none.
  std::vector<Key> path = {};
  /// How many elements the pieces have. Counted only as they are merged.
  std::int64_t elements = 0;
  /// Set for a tensor in several chunks whose dtype is unknown, and which so cannot be read.
  std::string unknown_dtype = {};

  [[nodiscard]] bool resembles(const Entry& other) const {
    return dtype == other.dtype && shape == other.shape;
  }
  /// Whether this has a further piece of a tensor that is complete in `merged` already.
  [[nodiscard]] bool exceeds(const Entry& merged) const {
    const auto is_new = [&](const auto& piece) { return !merged.pieces.contains(piece.first); };
    return resembles(merged) && std::ranges::any_of(pieces, is_new) &&
           merged.elements >= Box::whole(shape).elements();
  }
};

bool is_present(const PickleObject* field) { return field != nullptr && field->kind != Kind::None; }

/// Whether a _StorageInfo says that its item is compressed with zstd. Throws for other extensions.
bool is_compressed(const PickleObject& storage) {
  const PickleObject* transforms = storage.find("transform_descriptors");
  if (!is_present(transforms) || transforms->items.empty()) return false;
  for (const PickleObject* transform : transforms->items) {
    if (transform->text == "stream.zstd/1" && transforms->items.size() == 1) continue;
    fail(ErrorCode::Unsupported, "its data went through the extension ", transform->text,
         "; load it with a FileSystemReader that has that extension");
  }
  return true;
}

/// The dtype in a TensorProperties, whose state is a tuple or a dict, by the version of torch.
const PickleObject& dtype_in(const PickleObject& properties) {
  const bool has_tuple = properties.state != nullptr && properties.state->kind == Kind::Tuple;
  return has_tuple ? properties.state->item(0) : properties.field("dtype");
}

/// The keys in an entry of planner_data. Empty unless they flatten to `name`, as a planner may keep
/// anything there.
std::vector<Key> path_of(const PickleObject& steps, const std::string& name) {
  std::vector<Key> path;
  std::string joined;
  if (std::ssize(steps.items) > limits::kNesting) return {};
  for (const PickleObject* step : steps.items) {
    if (joined.size() + step->text.size() > name.size()) return {};
    path.push_back(step->kind == Kind::Integer ? Key::of(step->number)
                                               : Key::of(std::string(step->text)));
    (joined += path.back().text) += '.';
  }
  if (joined != name + '.') path.clear();
  return path;
}

/// Throws if the index describes more than the limits allow. A pickle can refer to one object many
/// times, so even a small index may.
void require_within_limits(const PickleObject& metadata) {
  constexpr const char* kPieces = "pieces in an index of stock DCP";
  const auto& entries = metadata.field("state_dict_metadata").pairs;
  const auto& stored = metadata.field("storage_data").pairs;
  require_few_entries(std::ssize(entries));
  require_within(std::ssize(stored), limits::kStockPieces, kPieces);
  Budget pieces(limits::kStockPieces, kPieces);
  Budget names(limits::kNameBytes, "bytes in the names of all entries");
  for (const auto& [key, described] : entries) {
    names.spend(std::ssize(key->text));
    if (const PickleObject* chunks = described->find("chunks"))
      pieces.spend(std::ssize(chunks->items));
  }
  for (const auto& [index, storage] : stored) names.spend(std::ssize(index->field("fqn").text));
  if (const PickleObject* planner_data = metadata.find("planner_data")) {
    for (const auto& [name, path] : planner_data->pairs) names.spend(std::ssize(name->text));
  }
}

/// Merges the indexes of one save into a manifest.
class IndexMerger {
 public:
  /// Adds the next index, which `is_this_ranks` if the loading rank wrote it. Returns false, and
  /// adds nothing, for an index that an earlier save by more ranks left behind.
  bool add(const Header& index, bool is_this_ranks) {
    const Pickle pickle(index.bytes);
    const PickleObject& metadata = pickle.root();
    if (metadata.find("state_dict_metadata") == nullptr)
      fail(ErrorCode::Unsupported, "it is not an index of stock DCP");
    require_within_limits(metadata);
    Placements placements = read_placements(metadata.field("storage_data"));
    std::unordered_map<std::string_view, const PickleObject*> paths;
    if (const PickleObject* planner_data = metadata.find("planner_data")) {
      for (const auto& [name, path] : planner_data->pairs) paths.emplace(name->text, path);
    }
    std::vector<std::pair<std::string, Entry>> entries;
    for (const auto& [key, described] : metadata.field("state_dict_metadata").pairs) {
      const std::string name = key->string();
      Entry entry = read_entry(name, *described, placements[key->text]);
      if (paths.contains(name)) entry.path = path_of(*paths[name], name);
      if (const auto known = merged_.find(name);
          known != merged_.end() && entry.exceeds(known->second))
        return false;
      entries.emplace_back(name, std::move(entry));
    }
    for (auto& [name, entry] : entries) merge(name, std::move(entry), is_this_ranks);
    return true;
  }

  Manifest finish() {
    builder_.tree().add({});
    for (const std::string& name : names_) {
      Entry& entry = merged_[name];
      if (entry.dtype == nullptr && entry.pieces.empty()) {
        fail({.code = ErrorCode::Damaged, .key = name},
             "the index is damaged: it does not say where ", in_quotes(name), " is stored");
      }
      Node leaf = builder_.leaf(add_array(name, entry));
      leaf.dcp_name = name;
      if (add_leaf(entry.path, leaf) || add_leaf({Key::of(name)}, leaf)) continue;
      fail({.code = ErrorCode::Unsupported, .key = name}, "its key ", in_quotes(name),
           " is both an entry and a container of others");
    }
    return builder_.finish();
  }

 private:
  using ByOffsets = std::map<Dims, Placement>;
  using Placements = std::unordered_map<std::string_view, ByOffsets>;

  /// For each flat name, its items by the offsets of their chunks.
  Placements read_placements(const PickleObject& storage_data) {
    Placements placements;
    for (const auto& [index, storage] : storage_data.pairs) {
      const std::int64_t offset = storage->field("offset").integer();
      const std::int64_t length = storage->field("length").integer();
      if (!lies_within({.offsets = {offset}, .sizes = {length}}, {limits::kTensorBytes})) {
        fail_damaged("it is damaged: an item has an impossible place");
      }
      const std::string name = storage->field("relative_path").string();
      require_name_within(name);
      Placement placement{.form = Placement::Form::Unopened};
      placement.extent = {
          .file = builder_.use_file(name, offset + length), .offset = offset, .bytes = length};
      placement.is_compressed = is_compressed(*storage);
      const PickleObject* offsets = index->find("offset");
      placements[index->field("fqn").text].emplace(
          is_present(offsets) ? offsets->integers() : Dims{}, std::move(placement));
    }
    return placements;
  }

  /// Reads one entry of state_dict_metadata. A chunk that was never written is left out, and so
  /// shows as a gap.
  static Entry read_entry(const std::string& name, const PickleObject& described,
                          const ByOffsets& placements) {
    Entry entry;
    const auto add_piece = [&](const Box& box) {
      const auto found = placements.find(box.offsets);
      if (found != placements.end()) entry.pieces.emplace(box, found->second);
    };
    if (described.find("chunks") == nullptr) {
      add_piece({});
      return entry;
    }
    const PickleObject& dtype = dtype_in(described.field("properties"));
    if (const auto& chunks = described.field("chunks").items;
        find_dtype(dtype.text) == nullptr && chunks.size() == 1) {
      // A whole tensor of an unknown dtype, such as a quantized one, can still be read as a value.
      const auto found = placements.find(chunks[0]->field("offsets").integers());
      if (found != placements.end()) entry.pieces.emplace(Box{}, found->second);
      return entry;
    }
    entry.shape = described.field("size").integers();
    entry.dtype = find_dtype(dtype.text);
    if (entry.dtype == nullptr) {
      entry.dtype = &dtype_named("uint8");
      entry.unknown_dtype = concat("torch.", dtype.text);
      return entry;
    }
    for (const PickleObject* chunk : described.field("chunks").items) {
      const Box box{.offsets = chunk->field("offsets").integers(),
                    .sizes = chunk->field("sizes").integers()};
      if (std::ranges::count(box.sizes, 0) > 0) continue;  // its offsets may lie anywhere
      if (!is_valid_shape(entry.shape) || !lies_within(box, entry.shape)) {
        fail({.code = ErrorCode::Damaged, .key = name}, "it is damaged: a chunk of ",
             in_quotes(name), " lies outside its shape");
      }
      add_piece(box);
    }
    return entry;
  }

  /// Where several indexes have the same piece, the loading rank's counts, and otherwise the first.
  void merge(const std::string& name, Entry entry, bool is_this_ranks) {
    const auto [place, is_new] = merged_.try_emplace(name);
    if (is_new) names_.push_back(name);
    Entry& merged = place->second;
    if (is_new || (is_this_ranks && !entry.resembles(merged)))
      merged = {.dtype = entry.dtype,
                .shape = entry.shape,
                .path = entry.path,
                .unknown_dtype = entry.unknown_dtype};
    if (!entry.resembles(merged)) return;
    for (auto& [box, placement] : entry.pieces) {
      const auto [piece, is_added] = merged.pieces.try_emplace(box);
      if (is_added)
        merged.elements = std::min(merged.elements + box.elements(), limits::kTensorBytes);
      if (is_added || is_this_ranks) piece->second = std::move(placement);
    }
  }

  int add_array(const std::string& name, Entry& entry) {
    if (entry.dtype == nullptr) return builder_.add_value(entry.pieces.begin()->second);
    if (!entry.unknown_dtype.empty())
      return builder_.add_unreadable(name, entry.unknown_dtype, entry.shape);
    return builder_.add_tensor(name, *entry.dtype, entry.shape, std::move(entry.pieces));
  }

  /// Puts the leaf into the tree under these keys. Returns false if there are none, or the place is
  /// taken.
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
  std::vector<std::string> names_;  // in the order of their first mention
  std::unordered_map<std::string, Entry> merged_;
};

}  // namespace

Manifest read_stock_indexes(std::vector<Header> indexes, int rank) {
  IndexMerger merger;
  for (int number = 0; number < std::ssize(indexes); ++number) {
    const Header& index = indexes[number];
    if (dcp_index_rank(index.file).value_or(number) != number) {
      fail(ErrorCode::FileLost, "no rank can find __", number, ".metadata, so what rank ", number,
           " saved is lost; load on all hosts, or copy their directories into one");
    }
    const bool is_current = about_file(index.file, index.path, [&] {
      require_no_lfs_pointer(index.bytes);
      return merger.add(index, dcp_index_rank(index.file) == rank);
    });
    if (!is_current) break;
  }
  Manifest manifest = merger.finish();
  if (indexes.size() == 1) manifest.stock_index = std::move(indexes.front().bytes);
  return manifest;
}

}  // namespace shardkeep
