// Gives each entry its node, and each chunk its placement.
#include "formats/orbax/reader.h"

#include <algorithm>

#include "base/wire.h"
#include "formats/foreign_run.h"
#include "formats/manifest_builder.h"
#include "formats/orbax/entries.h"
#include "geometry/view.h"

namespace shardkeep {
namespace {

/// Builds one manifest. `header` must outlive it.
class OrbaxManifestBuilder {
 public:
  explicit OrbaxManifestBuilder(const Header& header)
      : header_(&header), header_file_(builder_.use_file(header.file, header.file_size)) {}

  void add(const OrbaxEntry& entry) {
    // A container is a list if the key within it is a position.
    const auto container_of = [](const Key& key) {
      return key.kind == Key::Kind::Integer ? NodeKind::List : NodeKind::Mapping;
    };
    if (builder_.tree().nodes().empty())
      builder_.tree().add({.kind = container_of(entry.path.front())});
    std::vector<Node> path;
    for (std::size_t i = 0; i + 1 < entry.path.size(); ++i)
      path.push_back({.key = entry.path[i], .kind = container_of(entry.path[i + 1])});
    path.push_back(node_for(entry));
    path.back().key = entry.path.back();
    if (builder_.tree().add_path(std::move(path)) == kNone) {
      fail({.code = ErrorCode::Damaged, .path = header_->path}, header_->file,
           " is damaged: it lists the key ", in_quotes(entry.path.back().text), " twice");
    }
  }

  Manifest finish() {
    if (builder_.tree().nodes().empty()) builder_.tree().add({});
    return builder_.finish();
  }

 private:
  Node node_for(const OrbaxEntry& entry) {
    if (is_container(entry.kind)) return {.kind = entry.kind};
    if (!entry.refusal.empty())
      return builder_.leaf(builder_.add_refused(ErrorCode::Unsupported, entry.refusal));
    if (entry.kind == NodeKind::Value) {
      Node node = builder_.leaf(builder_.add_value(entry.pickle, header_file_));
      if (entry.is_none_or_empty) node.note = kNoneOrEmptyNote;
      return node;
    }
    Node node = builder_.leaf(add_array(entry));
    node.type = entry.type;
    return node;
  }

  /// A chunk that the checkpoint lacks becomes a gap, and never zeros.
  int add_array(const OrbaxEntry& entry) {
    const ZarrArray& array = entry.array;
    const std::string& name = entry.path.back().text;
    const DType* dtype = find_dtype(array.dtype);
    if (dtype == nullptr) return builder_.add_unreadable(name, array.dtype, array.shape);
    const View whole_chunk = View::packed(Box::whole(array.chunk_shape), *dtype, nullptr);
    ManifestBuilder::Placements pieces;
    for (std::int64_t chunk = 0; chunk < std::ssize(entry.chunks); ++chunk) {
      if (const std::optional<StoredValue>& stored = entry.chunks[chunk])
        pieces.emplace(array.box_of(chunk), place(*stored, array, whole_chunk));
    }
    return builder_.add_tensor(name, *dtype, array.shape, std::move(pieces));
  }

  Placement place(const StoredValue& stored, const ZarrArray& array, const View& whole_chunk) {
    Placement placement{.elements = {.dtype = whole_chunk.dtype, .strides = whole_chunk.strides}};
    std::int64_t bytes = std::max<std::int64_t>(stored.bytes - array.trailer_bytes, 0);
    if (array.is_compressed) {
      placement.decompressed_bytes = whole_chunk.bytes();
    } else if (bytes != whole_chunk.bytes()) {
      const bool is_short_file =
          !stored.inline_bytes && stored.offset == 0 && bytes < whole_chunk.bytes();
      if (!is_short_file) {
        fail_damaged(stored.file, " is damaged: it has a chunk of ", bytes, " bytes, and not of ",
                     whole_chunk.bytes());
      }
      bytes = whole_chunk.bytes();  // a read will find the file truncated, or missing
    }
    if (stored.inline_bytes) {
      placement.extent.file = builder_.use_file(stored.file, /*end=*/0);
      placement.inline_bytes = stored.inline_bytes->substr(0, bytes);
    } else {
      const std::int64_t end = stored.offset + std::max(stored.bytes, bytes + array.trailer_bytes);
      placement.extent = {
          .file = builder_.use_file(stored.file, end), .offset = stored.offset, .bytes = bytes};
    }
    return placement;
  }

  const Header* header_;
  ManifestBuilder builder_{Format::Orbax};
  int header_file_;
};

}  // namespace

std::string read_orbax_header(Store& store) {
  std::vector<OrbaxEntry> all;
  for (const OrbaxItem& item : list_orbax_items(store, names_in(store, ""))) {
    for (OrbaxEntry& entry : read_orbax_entries(store, item)) {
      // An item that is a single array has no key of its own.
      if (!item.key.empty() || entry.path.empty())
        entry.path.insert(entry.path.begin(), Key::of(item.key.empty() ? "state" : item.key));
      all.push_back(std::move(entry));
    }
  }
  return wire::encode(all);
}

Manifest read_orbax(const Header& header) {
  OrbaxManifestBuilder builder(header);
  for (const OrbaxEntry& entry : wire::decode<std::vector<OrbaxEntry>>(header.bytes))
    builder.add(entry);
  return builder.finish();
}

}  // namespace shardkeep
