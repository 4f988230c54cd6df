#include "format/dcp_index.h"

#include "base/crc32.h"
#include "base/error.h"
#include "format/file_names.h"
#include "format/pickle_writer.h"
#include "format/torch_item.h"

namespace shardkeep {
namespace {

constexpr std::string_view kMarker = "shardkeep ";
constexpr std::size_t kMarkerOffset = 7;  // after the protocol, and the string's opcode and length
constexpr std::string_view kMetadataModule = "torch.distributed.checkpoint.metadata";

class IndexWriter {
 public:
  IndexWriter(const Manifest& manifest, const std::vector<std::vector<Item>>& files)
      : manifest_(&manifest), places_(manifest.arrays.size()) {
    for (int array = 0; array < std::ssize(manifest.arrays); ++array) {
      places_[array].resize(manifest.layout_of(array).pieces.size());
    }
    for (int file = 0; file < std::ssize(files); ++file) {
      for (const Item& item : files[file]) places_[item.id.array][item.id.piece] = {file, &item};
    }
    // Whole containers come last: stock's converter applies entries in order, and cannot enter
    // one that it has already set.
    for (const bool leaves : {true, false}) {
      for (int i = 0; i < std::ssize(manifest.nodes); ++i) {
        const Node& node = manifest.nodes[i];
        if (node.dcp_name && is_leaf(node.kind) == leaves) {
          entries_.push_back({i, node.array, *node.dcp_name});
        }
      }
    }
  }

  std::string write(std::int64_t max_pieces) {
    out_.comment(concat(kMarker, manifest_->id));
    std::int64_t pieces = 0;
    for (const Entry& entry : entries_) pieces += std::ssize(places_[entry.array]);
    if (pieces > max_pieces) {
      out_.global("this checkpoint has too many pieces for stock DCP; load it with shardkeep", "_");
      return out_.finish();
    }
    object(kMetadataModule, "Metadata", [&] {
      table("state_dict_metadata", &IndexWriter::describe);
      table("planner_data", &IndexWriter::path);
      table("storage_data", &IndexWriter::locate);
      word("storage_meta");
      out_.none();
      word("version");
      out_.string("1.0.0");
    });
    return out_.finish();
  }

 private:
  struct Entry {
    int node;
    int array;
    std::string name;
  };
  struct Place {
    int file = 0;
    const Item* item = nullptr;
  };

  void word(const std::string& text) {
    out_.once("'" + text, [&] { out_.string(text); });
  }

  void named(std::string_view module, const std::string& name) {
    out_.once(name, [&] { out_.global(module, name); });
  }

  void object(std::string_view module, const std::string& name,
              const std::function<void()>& fields) {
    named(module, name);
    out_.instance([&] { out_.dict(fields); });
  }

  void size_field(const char* field, const Dims& dims) {
    word(field);
    named("torch", "Size");
    out_.call([&] { out_.integers(dims); });
  }

  void table(const char* field, void (IndexWriter::*write_entry)(const Entry&)) {
    word(field);
    out_.dict([&] {
      for (const Entry& entry : entries_) (this->*write_entry)(entry);
    });
  }

  void properties(const DType& dtype) {
    named(kMetadataModule, "TensorProperties");
    out_.instance([&] {
      out_.tuple([&] {
        named("torch", torch_dtype_name(dtype));
        named("torch.serialization", "_get_layout");
        out_.call([&] { word("torch.strided"); });
        out_.boolean(false);  // requires_grad
        named(kMetadataModule, "_MEM_FORMAT_ENCODING");
        out_.call([&] { out_.integer(0); });
        out_.boolean(false);  // pin_memory
      });
    });
  }

  void describe(const Entry& entry) {
    word(entry.name);
    const Array& array = manifest_->arrays[entry.array];
    if (array.is_value) {
      object(kMetadataModule, "BytesStorageMetadata", [] {});
      return;
    }
    const Layout& layout = manifest_->layout_of(entry.array);
    object(kMetadataModule, "TensorStorageMetadata", [&] {
      word("properties");
      properties(*array.dtype);
      size_field("size", layout.shape);
      word("chunks");
      out_.list([&] {
        for (const Box& box : layout.pieces) {
          object(kMetadataModule, "ChunkStorageMetadata", [&] {
            size_field("offsets", box.offsets);
            size_field("sizes", box.sizes);
          });
        }
      });
    });
  }

  void path(const Entry& entry) {
    const std::vector<Node>& nodes = manifest_->nodes;
    const std::vector<int> steps = path_to(nodes, entry.node);
    word(entry.name);
    out_.tuple([&] {
      if (manifest_->flat_names || steps.empty() || entry.name != dotted_name(nodes, entry.node)) {
        word(entry.name);
        return;
      }
      for (const int step : steps) {
        // DCP's root is always a mapping.
        if (step == steps.front() || nodes[nodes[step].parent].kind == NodeKind::Mapping) {
          word(nodes[step].key.text);
        } else {
          out_.integer(std::stoll(nodes[step].key.text));
        }
      }
    });
  }

  void locate(const Entry& entry) {
    for (const Place& place : places_[entry.array]) {
      if (place.item == nullptr) continue;
      object(kMetadataModule, "MetadataIndex", [&] {
        word("fqn");
        word(entry.name);
        if (manifest_->arrays[entry.array].is_value) return;
        word("index");
        out_.integer(place.item->id.piece);
        size_field("offset", manifest_->box_of(place.item->id).offsets);
      });
      object("torch.distributed.checkpoint.filesystem", "_StorageInfo", [&] {
        word("relative_path");
        word(data_file_name(manifest_->id, place.file));
        word("offset");
        out_.integer(place.item->offset);
        word("length");
        out_.integer(place.item->bytes);
      });
    }
  }

  const Manifest* manifest_;
  std::vector<std::vector<Place>> places_;
  std::vector<Entry> entries_;
  PickleWriter out_;
};

}  // namespace

std::string encode_dcp_index(const Manifest& manifest, const std::vector<std::vector<Item>>& items,
                             std::int64_t max_pieces) {
  return IndexWriter(manifest, items).write(max_pieces);
}

std::optional<std::string> dcp_index_owner(std::string_view head) {
  if (head.size() < kMarkerOffset) return std::nullopt;
  const std::string_view text =
      head.substr(kMarkerOffset, load_as<std::uint32_t>(&head[kMarkerOffset - 4]));
  if (!text.starts_with(kMarker) || !is_save_id(text.substr(kMarker.size()))) return std::nullopt;
  return std::string(text.substr(kMarker.size()));
}

bool is_stock_dcp_index(std::string_view head) {
  // In ours the marker pushes the module's name out of the head.
  return head.starts_with('\x80') &&
         head.substr(0, kDcpIndexHeadBytes).find(kMetadataModule) != std::string_view::npos;
}

std::string dcp_index_fingerprint(std::string_view index) {
  return concat(index.size(), ":", to_hex(crc32(bytes_of(index)), 8));
}

}  // namespace shardkeep
