// Pickles DCP's Metadata object, without Python. index_reader.cc describes its three dicts.
#include "formats/dcp/index_writer.h"

#include <algorithm>
#include <unordered_map>

#include "base/crc32.h"
#include "base/error.h"
#include "base/fingerprint.h"
#include "formats/torch/item_writer.h"
#include "formats/torch/pickle_writer.h"
#include "manifest/file_names.h"

namespace shardkeep {
namespace {

/// Our indexes begin with this and the save id, as a string that is pushed and popped again.
constexpr std::string_view kMarker = "shardkeep ";
constexpr std::size_t kMarkerOffset = 7;  // after the protocol, and the string's opcode and length
constexpr std::string_view kMetadataModule = "torch.distributed.checkpoint.metadata";

/// Writes one index. With millions of pieces that is large, so whatever repeats is written once,
/// and then referred to through the pickle's memo.
class IndexWriter {
 public:
  IndexWriter(const Manifest& manifest, const PlacedItems& files)
      : manifest_(&manifest),
        places_(manifest.arrays.size()),
        file_names_(files.size()),
        chunks_(manifest.layouts.size()) {
    std::size_t pieces = 0;
    for (int file = 0; file < std::ssize(files); ++file) {
      pieces += files[file].size();
      for (const Item& item : files[file]) {
        std::vector<Place>& places = places_[item.id.array];
        places.resize(manifest.layout_of(item.id.array).pieces.size());
        places[item.id.piece] = {.file = file, .item = &item};
      }
    }
    out_.reserve(pieces * kUsualBytesPerPiece);
    // The copies of containers (Node::has_xla_copy) come last, because stock's converter applies
    // entries in order, and cannot enter a container that it has already set.
    for (const bool leaves : {true, false}) {
      for (int i = 0; i < std::ssize(manifest.nodes); ++i) {
        const Node& node = manifest.nodes[i];
        if (node.dcp_name && is_leaf(node.kind) == leaves) {
          entries_.push_back({.node = i, .array = node.array, .name = *node.dcp_name});
        }
      }
    }
  }

  std::string write() {
    out_.comment(concat(kMarker, manifest_->id));
    object(kMetadataModule, "Metadata", [&] {
      table("state_dict_metadata", &IndexWriter::describe);
      table("planner_data", &IndexWriter::path);
      table("storage_data", &IndexWriter::locate);
      word("storage_meta");
      storage_meta();
      word("version");
      out_.string("1.0.0");
    });
    return out_.finish();
  }

 private:
  using Slot = PickleWriter::Slot;
  static constexpr std::size_t kUsualBytesPerPiece = 72;

  /// One name in the index.
  struct Entry {
    int node;
    int array;
    std::string_view name;
    Slot slot = {};
  };
  /// Where one piece is stored.
  struct Place {
    int file = 0;
    const Item* item = nullptr;
  };
  /// What the tensors with one layout share of a piece.
  struct Chunk {
    Slot fields;
    Slot offsets;
  };

  // word() and named() write a string and a global. They memoize it by the address of `literal`.
  void word(const char* literal) {
    out_.once(literals_[literal], [&] { out_.string(literal); });
  }
  void named(std::string_view module, const char* literal) {
    out_.once(literals_[literal], [&] { out_.global(module, literal); });
  }
  void name(Entry& entry) {
    out_.once(entry.slot, [&] { out_.string(entry.name); });
  }
  void object(std::string_view module, const char* name, auto fields) {
    named(module, name);
    out_.instance([&] { out_.dict(fields); });
  }
  void size(const Dims& dims) {
    named("torch", "Size");
    out_.call([&] { out_.integers(dims); });
  }
  /// Writes one of the three dicts, with `write_entry` for each name.
  void table(const char* field, void (IndexWriter::*write_entry)(Entry&)) {
    word(field);
    out_.dict([&] {
      for (Entry& entry : entries_) (this->*write_entry)(entry);
    });
  }

  void storage_meta() {
    if (!manifest_->storage_meta) {
      out_.none();
      return;
    }
    const StorageMeta& meta = *manifest_->storage_meta;
    object(kMetadataModule, "StorageMeta", [&] {
      word("checkpoint_id");
      if (meta.is_path) {
        out_.global("pathlib", "PosixPath");
        out_.call([&] { out_.string(meta.checkpoint_id); });
      } else {
        out_.string(meta.checkpoint_id);
      }
      word("save_id");
      out_.string(meta.save_id);
      word("load_id");
      out_.none();
      word("modules");
      out_.list([&] {
        for (const std::string& module : meta.modules) out_.string(module);
      });
    });
  }

  Chunk& chunk_of(PieceId id) {
    std::vector<Chunk>& chunks = chunks_[manifest_->arrays[id.array].layout];
    if (chunks.empty()) chunks.resize(manifest_->layout_of(id.array).pieces.size());
    return chunks[id.piece];
  }
  void offsets(PieceId id) {
    out_.once(chunk_of(id).offsets, [&] { size(manifest_->box_of(id).offsets); });
  }

  void properties(const DType& dtype) {
    named(kMetadataModule, "TensorProperties");
    out_.instance([&] {
      out_.once(properties_[&dtype], [&] {
        out_.tuple([&] {
          out_.global("torch", torch_dtype_name(dtype));
          named("torch.serialization", "_get_layout");
          out_.call([&] { word("torch.strided"); });
          out_.boolean(false);  // requires_grad
          named(kMetadataModule, "_MEM_FORMAT_ENCODING");
          out_.call([&] { out_.integer(0); });
          out_.boolean(false);  // pin_memory
        });
      });
    });
  }

  /// Writes a ChunkStorageMetadata. Tensors share its fields but not the object, which a planner
  /// may change.
  void chunk(PieceId id) {
    named(kMetadataModule, "ChunkStorageMetadata");
    out_.instance([&] {
      out_.once(chunk_of(id).fields, [&] {
        out_.dict([&] {
          word("offsets");
          offsets(id);
          word("sizes");
          size(manifest_->box_of(id).sizes);
        });
      });
    });
  }

  /// Writes a name's entry in state_dict_metadata.
  void describe(Entry& entry) {
    name(entry);
    const Array& array = manifest_->arrays[entry.array];
    if (array.is_value) {
      object(kMetadataModule, "BytesStorageMetadata", [] {});
      return;
    }
    const Layout& layout = manifest_->layout_of(entry.array);
    object(kMetadataModule, "TensorStorageMetadata", [&] {
      word("properties");
      properties(*array.dtype);
      word("size");
      size(layout.shape);
      word("chunks");
      out_.list([&] {
        for (int piece = 0; piece < layout.pieces.size(); ++piece) chunk({entry.array, piece});
      });
    });
  }

  /// Writes a name's entry in planner_data.
  void path(Entry& entry) {
    const std::vector<Node>& nodes = manifest_->nodes;
    const std::vector<int> steps = path_to(nodes, entry.node);
    name(entry);
    out_.tuple([&] {
      if (manifest_->flat_names || steps.size() <= 1 ||
          entry.name != dotted_name(nodes, entry.node)) {
        name(entry);
        return;
      }
      for (const int step : steps) {
        const std::string& key = nodes[step].key.text;
        // DCP's root is always a mapping.
        if (step == steps.front() || nodes[nodes[step].parent].kind == NodeKind::Mapping) {
          out_.once(keys_[key], [&] { out_.string(key); });
        } else {
          out_.integer(std::stoll(key));
        }
      }
    });
  }

  /// Writes the entries of a name's pieces in storage_data.
  void locate(Entry& entry) {
    for (const Place& place : places_[entry.array]) {
      object(kMetadataModule, "MetadataIndex", [&] {
        word("fqn");
        name(entry);
        if (manifest_->arrays[entry.array].is_value) return;
        word("index");
        out_.integer(place.item->id.piece);
        word("offset");
        offsets(place.item->id);
      });
      object("torch.distributed.checkpoint.filesystem", "_StorageInfo", [&] {
        word("relative_path");
        out_.once(file_names_[place.file],
                  [&] { out_.string(data_file_name(manifest_->id, place.file)); });
        word("offset");
        out_.integer(place.item->offset);
        word("length");
        out_.integer(place.item->bytes);
      });
    }
  }

  const Manifest* manifest_;
  std::vector<std::vector<Place>> places_;  // by array and piece
  std::vector<Entry> entries_;
  PickleWriter out_;
  std::unordered_map<const char*, Slot> literals_;
  std::unordered_map<std::string_view, Slot> keys_;
  std::unordered_map<const DType*, Slot> properties_;
  std::vector<Slot> file_names_;
  std::vector<std::vector<Chunk>> chunks_;  // by layout and piece
};

}  // namespace

DcpIndex build_dcp_index(const Manifest& manifest, std::int64_t max_pieces) {
  std::int64_t pieces = 0;
  for (const Node& node : manifest.nodes) {
    if (node.dcp_name) pieces += manifest.layout_of(node.array).pieces.size();
  }
  if (pieces > max_pieces) {
    PickleWriter stub;
    stub.comment(concat(kMarker, manifest.id));
    stub.global(
        "this checkpoint has too many pieces for stock DCP; load it with shardkeep, or build the "
        "full index with `shardkeep repair`",
        "_");
    return {.pickle = stub.finish(), .placed = {}};
  }
  DcpIndex index{.pickle = "", .placed = place_items(manifest)};
  index.pickle = IndexWriter(manifest, index.placed).write();
  return index;
}

std::string describe_for_dcp(const Manifest& manifest) { return IndexWriter(manifest, {}).write(); }

std::optional<std::string> dcp_index_owner(std::string_view head) {
  if (head.size() < kMarkerOffset) return std::nullopt;
  const std::string_view text =
      head.substr(kMarkerOffset, load_as<std::uint32_t>(&head[kMarkerOffset - 4]));
  if (!text.starts_with(kMarker) || !is_save_id(text.substr(kMarker.size()))) return std::nullopt;
  return std::string(text.substr(kMarker.size()));
}

bool is_stock_dcp_index(std::string_view head) {
  // In an index of ours, the marker pushes the module's name out of the head.
  return head.starts_with('\x80') &&
         head.substr(0, kDcpIndexHeadBytes).find(kMetadataModule) != std::string_view::npos;
}

std::string dcp_index_fingerprint(std::string_view index) {
  return concat(index.size(), ":", to_hex(crc32(bytes_of(index)), 8), ":",
                Fingerprint::of(bytes_of(index)).hex());
}

bool is_replaced_index(const Manifest& manifest, const std::string& fingerprint) {
  // The first release recorded just the size and the CRC.
  const std::string size_and_crc = fingerprint.substr(0, fingerprint.rfind(':'));
  return std::ranges::any_of(manifest.replaces, [&](const std::string& recorded) {
    return recorded == fingerprint || recorded == size_and_crc;
  });
}

}  // namespace shardkeep
