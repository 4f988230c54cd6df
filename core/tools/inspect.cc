#include "tools/inspect.h"

#include <algorithm>
#include <charconv>
#include <filesystem>
#include <map>

#include "formats/format_table.h"
#include "tools/keys.h"
#include "tools/opened.h"
#include "tools/value_text.h"

namespace shardkeep {
namespace {

using Entry = Inspection::Entry;

/// The rank that wrote a file, or kNone. Stock DCP has it only in the name, as in __3_0.distcp.
int writer_of(const Manifest& manifest, int file) {
  if (traits_of(manifest.format).records_holders) return manifest.files[file].stream.rank;
  const std::string& name = manifest.files[file].name;
  int rank = kNone;
  if (traits_of(manifest.format).is_stock_dcp && name.starts_with("__")) {
    std::from_chars(name.data() + 2, name.data() + name.size(), rank);
  }
  return rank;
}

/// The name of a data file. For a checkpoint that is given as a file, the manifest has only "" or
/// "../name".
std::string shown_name(const Store& store, const Manifest& manifest, int file) {
  const std::string name = manifest.file_name(file);
  return name.empty() || name.starts_with("../")
             ? std::filesystem::path(store.path_of(name)).filename().string()
             : name;
}

std::vector<Inspection::Writer> list_writers(const Store& store, const Manifest& manifest) {
  std::map<std::pair<int, std::string>, Inspection::Writer> writers;
  for (int file = 0; file < std::ssize(manifest.files); ++file) {
    const int rank = writer_of(manifest, file);
    const std::string name = rank == kNone ? shown_name(store, manifest, file) : "";
    Inspection::Writer& writer = writers.try_emplace({rank, name}, rank, name).first->second;
    ++writer.files;
    writer.bytes += manifest.files[file].size;
  }
  std::vector<Inspection::Writer> all;
  all.reserve(writers.size());
  for (auto& [key, writer] : writers) all.push_back(std::move(writer));
  return all;
}

/// Builds an Inspection. `entries_[i]` describes `leaves_[i]`.
class Inspector {
 public:
  Inspector(const ToolContext& context, const Stores& host_dirs)
      : context_(&context), opened_(context, host_dirs, /*may_be_partial=*/true) {}

  Inspection run(const InspectOptions& options) {
    const Manifest& manifest = opened_.manifest();
    choose(options.pattern);
    if (leaves_.size() == 1 && entries_.front().dtype != nullptr) list_shards();
    if (options.with_values) read_all(&Inspector::is_value, &Inspector::read_values);
    for (std::size_t i = 0; i < leaves_.size() && options.with_values; ++i) {
      if (entries_[i].dtype != nullptr && entries_[i].remark.empty())
        attempt(i, [&] { read_first_elements(i); });
    }
    if (options.with_statistics) read_all(&Inspector::has_numbers, &Inspector::read_statistics);
    int absent = opened_.files_beside();
    for (int file = 0; file < std::ssize(manifest.files); ++file)
      absent += opened_.checkpoint().has_file(file) ? 0 : 1;
    return {.format = manifest.format,
            .id = manifest.id,
            .world_size = manifest.world_size,
            .copies = manifest.copies,
            .label = manifest.label,
            .entries = std::move(entries_),
            .writers = list_writers(opened_.store(), manifest),
            .absent_files = absent,
            .is_damaged = is_damaged_};
  }

 private:
  /// Makes an entry for each key that matches, from the manifest alone.
  void choose(const std::optional<std::string>& pattern) {
    const Manifest& manifest = opened_.manifest();
    std::vector<std::string> names;
    std::map<int, std::string> first_names;
    for (const Leaf& leaf : list_leaves(manifest)) {
      names.push_back(leaf.name);
      const auto [first, is_first] = first_names.try_emplace(leaf.array, leaf.name);
      if (pattern && !matches(*pattern, leaf.name)) continue;
      leaves_.push_back(leaf);
      Entry& entry = entries_.emplace_back(leaf.name);
      for (const int node : path_to(manifest.nodes, leaf.node))
        entry.path.push_back(manifest.nodes[node].key.text);
      entry.bytes = opened_.bytes_of(leaf.array);
      entry.pieces = manifest.layout_of(leaf.array).pieces.size();
      if (!is_first) entry.tied_to = first->second;
      if (const std::string& refusal = manifest.arrays[leaf.array].refusal; !refusal.empty())
        entry.remark = "it " + refusal;
      if (manifest.arrays[leaf.array].is_value) continue;
      entry.dtype = manifest.arrays[leaf.array].dtype;
      entry.shape = manifest.layout_of(leaf.array).shape;
      entry.dtype_name = manifest.arrays[leaf.array].dtype_name();
      if (!manifest.arrays[leaf.array].unknown_dtype.empty()) entry.bytes.reset();
      if (manifest.other_ranks > 0 && entry.remark.empty()) show_as_shard(leaf.array, entry);
    }
    if (pattern && leaves_.empty()) fail_for_key(/*option=*/"", *pattern, names);
  }

  /// In one rank's file of DTensors: says which part of the tensor the file has, unless that is
  /// all.
  void show_as_shard(int array, Entry& entry) const {
    const Pieces& pieces = opened_.manifest().layout_of(array).pieces;
    const std::int64_t elements = pieces.empty() ? 0 : pieces.elements(0);
    if (elements == Box::whole(entry.shape).elements()) return;
    entry.bytes = elements * entry.dtype->size;
    entry.remark = pieces.empty() ? "only an empty shard" : "only the shard " + box_text(pieces[0]);
  }

  void list_shards() {
    const Manifest& manifest = opened_.manifest();
    for (PieceId id{leaves_.front().array, 0}; id.piece < entries_.front().pieces; ++id.piece) {
      const int file = manifest.file_of(id);
      entries_.front().shards.push_back({.box = manifest.box_of(id),
                                         .writer = writer_of(manifest, file),
                                         .holders = traits_of(manifest.format).records_holders
                                                        ? manifest.holders_of(id).size()
                                                        : 0,
                                         .file = shown_name(opened_.store(), manifest, file)});
    }
  }

  [[nodiscard]] bool has_numbers(std::size_t i) const {
    return entries_[i].dtype != nullptr && is_numeric(*entries_[i].dtype);
  }

  [[nodiscard]] bool is_value(std::size_t i) const { return entries_[i].dtype == nullptr; }

  /// Runs `work` for entry `i`, and makes a failure its remark. A missing file is not counted as
  /// damage, since it may lie on another host.
  void attempt(std::size_t i, const std::function<void()>& work) {
    try {
      work();
    } catch (const Error& error) {
      context_->session->poll()();  // a timeout or Ctrl-C ends the call
      entries_[i].remark = error.what();
      is_damaged_ |= error.code() == ErrorCode::Damaged;
    }
  }

  /// Calls `read` for the entries that `applies` to: for all at once, which is fastest, and if that
  /// fails for each by itself.
  void read_all(bool (Inspector::*applies)(std::size_t) const,
                void (Inspector::*read)(const std::vector<std::size_t>&)) {
    std::vector<std::size_t> chosen;
    for (std::size_t i = 0; i < leaves_.size(); ++i) {
      if ((this->*applies)(i) && entries_[i].remark.empty()) chosen.push_back(i);
    }
    if (succeeds([&] { (this->*read)(chosen); })) return;
    for (const std::size_t i : chosen) attempt(i, [&] { (this->*read)({i}); });
  }

  void read_values(const std::vector<std::size_t>& values) {
    std::vector<PieceId> pieces;
    pieces.reserve(values.size());
    for (const std::size_t i : values) pieces.push_back({.array = leaves_[i].array, .piece = 0});
    const std::size_t limit =
        leaves_.size() == 1 ? limits::kShownValueBytes : limits::kListedValueBytes;
    opened_.read_items(pieces, [&](std::size_t position, const std::string& item) {
      entries_[values[position]].value = value_text(item, limit);
    });
  }

  void read_first_elements(std::size_t i) {
    const Box whole = Box::whole(entries_[i].shape);
    const std::int64_t count = std::min(
        whole.elements(), leaves_.size() == 1 ? limits::kShownElements : limits::kListedElements);
    if (count == 0) return;
    OpenedCheckpoint::Batch batch;
    for_each_box_in_range(whole, 0, count, [&](const Box& box, std::int64_t /*first*/) {
      batch.push_back({.request = i,
                       .array = leaves_[i].array,
                       .view = View::packed(box, *entries_[i].dtype, nullptr)});
    });
    const Buffer buffer(limits::kReadBytes);
    opened_.read(batch, buffer);
    for (const Slab& slab : batch) {
      std::ranges::move(first_elements(slab.view, count),
                        std::back_inserter(entries_[i].first_elements));
    }
  }

  void read_statistics(const std::vector<std::size_t>& tensors) {
    std::vector<OpenedCheckpoint::Request> requests;
    for (const std::size_t i : tensors) {
      requests.push_back({.array = leaves_[i].array});
      context_->progress->total += entries_[i].bytes.value_or(0);
    }
    std::vector<Statistics> found(tensors.size());
    opened_.stream(requests, [&](const Slab& slab) { found[slab.request].add(slab.view); });
    for (std::size_t i = 0; i < found.size(); ++i) entries_[tensors[i]].statistics = found[i];
  }

  const ToolContext* context_;
  OpenedCheckpoint opened_;
  std::vector<Leaf> leaves_;
  std::vector<Entry> entries_;
  bool is_damaged_ = false;
};

}  // namespace

Inspection inspect(const ToolContext& context, const Stores& host_dirs,
                   const InspectOptions& options) {
  return Inspector(context, host_dirs).run(options);
}

}  // namespace shardkeep
