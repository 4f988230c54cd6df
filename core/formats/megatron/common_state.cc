// Either form of the common state is the output of torch.save: a file, or an item within one.
#include "formats/megatron/common_state.h"

#include <algorithm>

#include "base/contains.h"
#include "base/wire.h"
#include "formats/model_folder.h"
#include "formats/torch/torch_file.h"

namespace shardkeep {
namespace {

constexpr const char* kMegatronMetadataName = "metadata.json";
constexpr const char* kCommonFileName = "common.pt";
constexpr const char* kCommonStateKey = "common_state/shard_0_1";

/// A Header, and where in its file the output of torch.save begins.
using PlacedHeader = std::pair<Header, std::int64_t>;

/// A range of a file, as a file of its own.
class FileWindow final : public FileReader {
 public:
  FileWindow(FileReader& file, const Extent& extent) : file_(&file), extent_(extent) {}

  [[nodiscard]] std::int64_t size() const override { return extent_.bytes; }
  void read(std::int64_t offset, MutableBytes out) override {
    file_->read(extent_.offset + offset, out);
  }

 private:
  FileReader* file_;
  Extent extent_;
};

std::string read_megatron_metadata(Store& store) {
  return read_file(store, kMegatronMetadataName, limits::kBlockBytes).value_or("");
}

/// Reads the header of a whole file, or else of the `item` within it.
std::string read_placed_header(Store& store, const std::string& name,
                               const std::optional<Extent>& item) {
  const std::string path = store.path_of(name);
  return about_file(name, path, [&] {
    const auto file = open_if_present(store, name);
    if (!file && item) return std::string();  // a load of that key will name the file
    if (!file) {
      fail(ErrorCode::FileLost, "the file, which has Megatron's common state, is missing; restore ",
           "it, or move ", kMegatronMetadataName, " away to read just the tensors");
    }
    const Extent extent = item.value_or(Extent{.bytes = file->size()});
    FileWindow window(*file, extent);
    const Header header{.file = name,
                        .file_size = extent.offset + extent.bytes,
                        .bytes = read_torch_file_header(window, /*with_numbers=*/false),
                        .path = path};
    return wire::encode(PlacedHeader(header, extent.offset));
  });
}

}  // namespace

std::string read_megatron_backend(Store& store, const Listing& listing) {
  if (!contains(listing.others, kMegatronMetadataName)) return "";
  return config_string(read_megatron_metadata(store), "sharded_backend");
}

std::string read_common_state(Store& store, const Manifest& stock) {
  const auto node = std::ranges::find(stock.nodes, kCommonStateKey, &Node::dcp_name);
  if (node != stock.nodes.end() && stock.arrays[node->array].is_value) {
    const Placement& item = stock.arrays[node->array].placements.front();
    if (item.is_compressed) return "";
    return read_placed_header(store, stock.file_name(item.extent.file), item.extent);
  }
  const bool has_file = !config_string(read_megatron_metadata(store), "common_backend").empty();
  return has_file ? read_placed_header(store, kCommonFileName, std::nullopt) : "";
}

Manifest with_common_state(Manifest stock, const std::string& header) {
  const TreeIndex taken(stock.nodes);
  const auto first_new = static_cast<int>(stock.nodes.size());
  ManifestBuilder builder(Format::Megatron, std::move(stock));
  if (header.empty()) return builder.finish();

  const auto [stored, offset] = wire::decode<PlacedHeader>(header);
  const TorchFile file(builder, stored, offset);
  // Within DCP, Megatron wraps each object in a list.
  const PickleObject& state = file.root().items.size() == 1 ? file.root().item(0) : file.root();
  for (const auto& [name, value] : state.pairs) {
    const Key key = Key::of(file.naming_errors([&, name = name] { return name->string(); }));
    if (taken.child(0, key) == kNone) file.add(*value, /*parent=*/0, key);
  }
  Manifest manifest = builder.finish();
  for (int node = first_new; node < std::ssize(manifest.nodes); ++node) {
    if (is_leaf(manifest.nodes[node].kind))
      manifest.nodes[node].dcp_name = dotted_name(manifest.nodes, node);
  }
  return manifest;
}

}  // namespace shardkeep
