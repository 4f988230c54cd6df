// Reads each file as any other of torch.save, and then merges the ranks' trees, entry by entry.
#include "formats/per_rank/reader.h"

#include <algorithm>
#include <array>
#include <functional>
#include <map>
#include <unordered_map>

#include "base/budget.h"
#include "base/contains.h"
#include "formats/per_rank/file_names.h"
#include "formats/rank_files.h"
#include "formats/torch/dtensor.h"
#include "formats/torch/torch_file.h"

namespace shardkeep {
namespace {

/// The keys under which optimizers, schedulers and training loops count steps. No two ranks of one
/// save differ in these.
constexpr std::array<std::string_view, 4> kStepKeys{"step", "global_step", "global_steps",
                                                    "last_epoch"};

/// One rank's file of one item, read by itself.
struct RankFile {
  const Header* header = nullptr;
  RankFileName name;
  Manifest manifest;
  std::vector<std::vector<int>> children;
  MeshEvidence meshes;

  static RankFile of(const Header& header) {
    const auto name = RankFileName::of(header.file);
    if (!name) fail(ErrorCode::Unsupported, header.file, " is not named for a rank");
    ManifestBuilder builder(Format::TorchSave);
    const TorchFile file(builder, header);
    file.add(file.root(), /*parent=*/kNone, Key{});
    RankFile read{.header = &header,
                  .name = *name,
                  .manifest = builder.finish(),
                  .children = {},
                  .meshes = file.naming_errors([&] { return MeshEvidence::of(file.pickle()); })};
    read.children = list_children(read.manifest.nodes);
    return read;
  }

  [[noreturn]] void fail_as_foreign(const std::string& finding) const {
    fail({.code = ErrorCode::Damaged, .path = header->path}, header->file, " ", finding,
         ", so the directory has files of two saves; restore it, or load another step");
  }
};

/// What one rank's file has at some place in the tree.
struct RankEntry {
  const RankFile* file = nullptr;
  int number = 0;

  [[nodiscard]] const Node& node() const { return file->manifest.nodes[number]; }
  [[nodiscard]] const Array& array() const { return file->manifest.arrays[node().array]; }
  [[nodiscard]] const Layout& layout() const { return file->manifest.layout_of(node().array); }
  [[nodiscard]] const std::string& file_name() const { return file->header->file; }

  /// Whether it lies at state[POSITION][KEY], where torch's optimizers keep a parameter's state.
  [[nodiscard]] bool is_parameter_state() const {
    const std::vector<Node>& nodes = file->manifest.nodes;
    if (node().parent == kNone || nodes[node().parent].parent == kNone) return false;
    const Node& parameter = nodes[node().parent];
    return parameter.key.kind == Key::Kind::Integer && nodes[parameter.parent].key.text == "state";
  }

  /// Whether it is a part of a tensor, and not a whole one or a value.
  [[nodiscard]] bool is_shard() const {
    const std::int64_t elements = layout().pieces.empty() ? 0 : layout().pieces.elements(0);
    return !array().is_value && elements < Box::whole(layout().shape).elements();
  }

  /// A text that is equal for leaves whose pickles, shapes and checksums are. Where torch computed
  /// no checksum, it is unlike any other rank's.
  [[nodiscard]] std::string signature() const {
    std::string text = concat(array().dtype->name, shape_text(layout().shape));
    const auto add = [&](const Extent& extent) {
      text += concat(" ", extent.bytes, extent.crc ? concat(" ", *extent.crc) : file_name());
    };
    for (const Placement& placement : array().placements) {
      text +=
          concat(placement.elements.start, shape_text(placement.elements.strides),
                 placement.elements.is_negated, placement.elements.is_conjugated, placement.pickle);
      if (placement.pickle.empty()) add(placement.extent);
      for (const auto& [key, extent] : placement.storages) add(extent);
    }
    return text;
  }
};

/// The ranks' entries at one place, in the order of the ranks.
using RankEntries = std::vector<RankEntry>;

/// Whether two replicas of a shard are proved to differ. A checksum covers a whole storage, and
/// FSDP2 leaves any padding in that as it finds it.
bool are_proved_to_differ(const Box& box, const Placement& one, const Placement& other) {
  const auto has_own_crc = [&](const Placement& placement) {
    return placement.extent.crc &&
           placement.extent.bytes == box.elements() * placement.elements.dtype->size;
  };
  return has_own_crc(one) && has_own_crc(other) && one.elements.strides == other.elements.strides &&
         one.extent.crc != other.extent.crc;
}

/// Merges the trees of the ranks' files into one manifest.
class RankMerger {
 public:
  explicit RankMerger(int world_size) {
    builder_.set_world_size(world_size);
    builder_.tree().add({});
  }

  /// Adds the files of one item, in the order of their ranks.
  void add_item(const std::string& item, const std::vector<RankFile>& files) {
    RankEntries roots;
    for (const RankFile& file : files) {
      builder_.use_file(file.header->file, file.header->file_size);
      roots.push_back({.file = &file});
    }
    tied_.clear();
    file_count_ = files.size();
    is_of_one_step_ = false;
    doubt_.reset();
    const auto is_mapping = [](const RankEntry& root) {
      return root.node().kind == NodeKind::Mapping;
    };
    if (item.empty() && std::ranges::all_of(roots, is_mapping)) {
      add_children(roots, /*parent=*/0);
    } else {
      add(roots, /*parent=*/0, Key::of(item.empty() ? "state" : item));
    }
    if (doubt_ && !is_of_one_step_) doubt_->first->fail_as_foreign(doubt_->second);
  }

  Manifest finish() { return builder_.finish(); }

 private:
  void add(const RankEntries& entries, int parent, const Key& key) {
    const Node& first = entries.front().node();
    const bool are_alike = std::ranges::all_of(
        entries, [&](const RankEntry& entry) { return entry.node().kind == first.kind; });
    const auto is_leaf_entry = [](const RankEntry& entry) { return is_leaf(entry.node().kind); };
    if (are_alike && is_container(first.kind)) {
      add_children(entries, place(entries, parent, key, {.kind = first.kind, .type = first.type}));
    } else if (!std::ranges::all_of(entries, is_leaf_entry)) {
      const int array = builder_.add_refused(
          ErrorCode::Unsupported, "is of different kinds in the ranks' files; leave it out");
      place(entries, parent, key, builder_.leaf(array));
    } else if (const int refused = add_if_refused(entries); refused != kNone) {
      place(entries, parent, key, builder_.leaf(refused));
    } else if (std::ranges::any_of(entries, &RankEntry::is_shard)) {
      place(entries, parent, key, builder_.leaf(add_shards(entries)));
    } else {
      add_whole(entries, parent, key);
    }
  }

  /// Adds the children that any rank has, in the order in which they first appear.
  void add_children(const RankEntries& containers, int parent) {
    std::vector<RankEntries> children;
    std::unordered_map<std::string, std::size_t> by_key;
    for (const RankEntry& container : containers) {
      for (const int number : container.file->children[container.number]) {
        const RankEntry child{.file = container.file, .number = number};
        const auto [known, is_new] = by_key.emplace(child.node().key.identity(), children.size());
        if (is_new) children.emplace_back();
        children[known->second].push_back(child);
      }
    }
    for (const RankEntries& child : children) add(child, parent, child.front().node().key);
  }

  /// Adds a node that the ranks of these entries saved.
  int place(const RankEntries& entries, int parent, const Key& key, Node node) {
    Ranks ranks;
    for (const RankEntry& entry : entries) ranks.push_back(static_cast<int>(entry.file->name.rank));
    node.holders = builder_.use_holders(ranks);
    return builder_.add_node(parent, key, std::move(node));
  }

  /// The array of a leaf that some rank's file has in a form that cannot be read. Otherwise kNone.
  int add_if_refused(const RankEntries& entries) {
    for (const RankEntry& entry : entries) {
      const Array& array = entry.array();
      std::string why = array.refusal;
      if (!array.is_value && !array.placements.empty() && !array.placements[0].pickle.empty()) {
        why =
            "is a tensor subclass other than DTensor, such as a ShardedTensor, which only its own "
            "code can put together; leave it out, or load it with the job that saved it";
      }
      if (!why.empty()) {
        return builder_.add_refused(ErrorCode::Unsupported, why, array.dtype, entry.layout().shape);
      }
    }
    return kNone;
  }

  /// The placement of an entry's one piece, with its file's number in the merged manifest.
  Placement placement_of(const RankEntry& entry) {
    Placement placement = entry.array().placements.front();
    placement.extent.file = builder_.use_file(entry.file_name(), entry.file->header->file_size);
    for (auto& [key, extent] : placement.storages) extent.file = placement.extent.file;
    return placement;
  }

  /// The array of the entries that have data. It is made by `add_array`, unless the same arrays of
  /// the same files have made one before, in which case the tensors were tied.
  int add_unless_tied(const RankEntries& entries, const std::function<int()>& add_array) {
    std::vector<std::pair<const RankFile*, int>> sources;
    for (const RankEntry& entry : entries) {
      if (!entry.array().placements.empty()) sources.emplace_back(entry.file, entry.node().array);
    }
    if (sources.empty()) return add_array();
    const auto [tied, is_new] = tied_.try_emplace(std::move(sources), kNone);
    if (is_new) tied->second = add_array();
    return tied->second;
  }

  /// Adds the tensor that these shards make, and returns its array.
  int add_shards(const RankEntries& entries) {
    const RankEntry& first = entries.front();
    const DType& dtype = *first.array().dtype;
    const Dims& shape = first.layout().shape;
    const auto refuse = [&](const RankEntry& one, const RankEntry& other) {
      return builder_.add_refused(
          ErrorCode::Damaged,
          concat("is not the same in ", one.file_name(), " and ", other.file_name(),
                 ". Either those are of two saves, or replicas had drifted apart, or pipeline "
                 "stages shared the key. Leave it out, or load another step"),
          &dtype, shape);
    };
    return add_unless_tied(entries, [&] {
      ManifestBuilder::Placements pieces;
      std::map<Box, const RankEntry*> holders;
      for (const RankEntry& entry : entries) {
        if (entry.array().is_value || entry.array().dtype != &dtype ||
            entry.layout().shape != shape)
          return refuse(first, entry);
        if (entry.layout().pieces.empty()) continue;
        const Box box = entry.layout().pieces[0];
        const auto [holder, is_new] = holders.emplace(box, &entry);
        if (is_new) {
          pieces.emplace(box, placement_of(entry));
        } else if (are_proved_to_differ(box, pieces.at(box), entry.array().placements.front())) {
          return refuse(*holder->second, entry);
        }
      }
      return builder_.add_tensor(first.node().key.text, dtype, shape, std::move(pieces));
    });
  }

  /// Adds a leaf that each rank has whole: once, or with a version for each that differs.
  void add_whole(const RankEntries& entries, int parent, const Key& key) {
    std::vector<std::string> signatures;
    for (const RankEntry& entry : entries) signatures.push_back(entry.signature());
    const auto odd = find_odd_one(signatures);
    if (contains(kStepKeys, key.text)) compare_counts(entries, odd);
    const RankEntry& first = entries.front();
    const bool is_flat_moment = !first.array().is_value && first.layout().shape.size() == 1 &&
                                first.is_parameter_state() && key.text != "step";
    if (is_flat_moment && (odd || entries.size() < file_count_)) {
      const int array = builder_.add_refused(
          ErrorCode::Unsupported,
          "is a flat shard of an optimizer's state, as FSDP1 saves it, and nothing records where "
          "it belongs; leave the optimizer out, or load it with the job that saved it");
      place(entries, parent, key, builder_.leaf(array));
      return;
    }
    if (!odd) {
      place(entries, parent, key, builder_.leaf(add_copy(first)));
      return;
    }
    const int versions = place(entries, parent, key, {.kind = NodeKind::Differs});
    for (const RankEntry& entry : entries)
      place({entry}, versions, Key{}, builder_.leaf(add_copy(entry)));
  }

  /// Throws if a count of steps shows files of two saves. `odd` has the positions of two entries
  /// that differ, if any do. A count that a rank may keep for itself, such as a data loader's,
  /// decides only if the files have no other.
  void compare_counts(const RankEntries& entries,
                      const std::optional<std::pair<std::size_t, std::size_t>>& odd) {
    const RankEntry& first = entries.front();
    const bool is_the_jobs = first.node().parent == 0 || first.is_parameter_state() ||
                             first.node().key.text == "last_epoch";
    if (!odd) {
      is_of_one_step_ |= is_the_jobs && entries.size() == file_count_;
      return;
    }
    const RankEntry& blamed = entries[odd->first];
    const std::vector<Placement>& stored = blamed.array().placements;
    if (stored.empty() || (!stored[0].extent.crc && stored[0].pickle.empty())) return;  // no proof
    const std::string finding = concat("has another ", in_quotes(first.node().key.text), " than ",
                                       entries[odd->second].file_name());
    if (is_the_jobs) blamed.file->fail_as_foreign(finding);
    doubt_.emplace(blamed.file, finding);
  }

  /// Adds one rank's whole tensor or value, and returns its array.
  int add_copy(const RankEntry& entry) {
    if (entry.array().is_value) return builder_.add_value(placement_of(entry));
    return add_unless_tied({entry}, [&] {
      const Dims& shape = entry.layout().shape;
      ManifestBuilder::Placements pieces;
      if (!entry.array().placements.empty()) pieces.emplace(Box::whole(shape), placement_of(entry));
      return builder_.add_tensor(entry.node().key.text, *entry.array().dtype, shape,
                                 std::move(pieces));
    });
  }

  ManifestBuilder builder_{Format::PerRankFiles};
  /// The merged array of each list of the files' own arrays.
  std::map<std::vector<std::pair<const RankFile*, int>>, int> tied_;
  /// Of the item that is being added: its number of files, whether a count has shown them to be of
  /// one step, and a file that seems not to be, with the reason.
  std::size_t file_count_ = 0;
  bool is_of_one_step_ = false;
  std::optional<std::pair<const RankFile*, std::string>> doubt_;
};

/// The world size that a file proves, by its name or else by its device meshes. That is only a
/// lower bound in the second case, and 0 if it has no mesh.
std::int64_t world_size_in(const RankFile& file) {
  return file.name.world_size > 0 ? file.name.world_size : file.meshes.world_size;
}

/// Throws unless an item has one file for each rank, each saved by the rank that it is named for.
void require_all_ranks(const std::vector<RankFile>& files, std::int64_t world_size) {
  const RankFile& first = files.front();
  for (const RankFile& file : files) {
    if (file.name.world_size != first.name.world_size || file.name.prefix != first.name.prefix)
      file.fail_as_foreign(concat("lies beside ", first.header->file));
    if (file.name.rank >= world_size)
      file.fail_as_foreign(concat("is one too many for a save by ", world_size, " ranks"));
  }
  for (std::int64_t rank = 0; rank < world_size; ++rank) {
    if (rank >= std::ssize(files) || files[rank].name.rank != rank) {
      const std::string name = first.name.for_rank(rank);
      const std::string& path = first.header->path;
      fail_for_missing_rank_file("one file for each rank", name,
                                 path.substr(0, path.rfind(first.header->file)) + name);
    }
  }
  if (std::ssize(files) > world_size) files.back().fail_as_foreign("is a rank's second file");
}

}  // namespace

Manifest read_rank_files(const std::vector<Header>& headers) {
  std::map<std::string, std::vector<RankFile>> items;
  std::int64_t world_size = 1;
  for (const Header& header : headers) {
    RankFile file = RankFile::of(header);
    if (const std::int64_t saver = file.meshes.rank.value_or(file.name.rank);
        saver != file.name.rank) {
      fail({.code = ErrorCode::Conflict, .path = header.path}, header.file,
           " has the shards of rank ", saver,
           ", which its name does not say; put each step's files in a directory of their "
           "own, and end each file's name with its rank");
    }
    world_size = std::max(world_size, world_size_in(file));
    // Pipeline stages may each have a mesh of their own, which shows only some of the ranks.
    if (file.name.world_size == 0 && file.meshes.world_size > 0)
      world_size = std::max(world_size, file.name.rank + 1);
    items[file.name.item].push_back(std::move(file));
  }
  require_within(world_size, limits::kRanks, "ranks");
  for (auto& [item, files] : items) {
    std::ranges::sort(files, {}, [](const RankFile& file) { return file.name.rank; });
    require_all_ranks(files, world_size);
  }
  RankMerger merger(static_cast<int>(world_size));
  for (const auto& [item, files] : items) merger.add_item(item, files);
  return merger.finish();
}

}  // namespace shardkeep
