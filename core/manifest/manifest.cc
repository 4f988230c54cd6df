// Look-ups in a manifest.
#include "manifest/manifest.h"

#include <algorithm>

#include "base/error.h"
#include "manifest/file_names.h"

namespace shardkeep {
namespace {

/// The dotted name of the first node that refers to an array. Empty if none does.
std::string key_of_array(const std::vector<Node>& nodes, int array) {
  const auto node = std::ranges::find(nodes, array, &Node::array);
  return node == nodes.end() ? "" : dotted_name(nodes, static_cast<int>(node - nodes.begin()));
}

}  // namespace

int Manifest::file_of(PieceId id) const {
  if (format != Format::Native) return arrays[id.array].placements[id.piece].extent.file;
  const Stream stream = stream_of(id);
  const auto found = std::ranges::lower_bound(files, stream, {}, &DataFile::stream);
  if (found == files.end() || found->stream != stream) {
    const std::string key = key_of_array(nodes, id.array);
    fail({.code = ErrorCode::Damaged, .key = key}, "the manifest lists no file for ",
         in_quotes(key));
  }
  return static_cast<int>(found - files.begin());
}

std::string Manifest::file_name(int file) const {
  return format == Format::Native ? data_file_name(id, file) : files[file].name;
}

bool Manifest::is_held_by(int node, int rank) const {
  return std::ranges::binary_search(holder_sets[nodes[node].holders], rank);
}

int Manifest::version_of(const std::vector<int>& versions, int rank) const {
  const auto found =
      std::ranges::find_if(versions, [&](int version) { return is_held_by(version, rank); });
  return found == versions.end() ? kNone : *found;
}

std::vector<std::string> Manifest::array_names() const {
  std::vector<std::string> names(arrays.size());
  for (int node = 0; node < std::ssize(nodes); ++node) {
    const int array = nodes[node].array;
    if (array != kNone && names[array].empty()) names[array] = in_quotes(dotted_name(nodes, node));
  }
  for (std::size_t array = 0; array < names.size(); ++array) {
    if (names[array].empty() && !arrays[array].former_key.empty())
      names[array] = in_quotes(arrays[array].former_key);
  }
  return names;
}

MappedTensor Manifest::as_mapped(int array, const std::string& key) const {
  if (arrays[array].mapped) return *arrays[array].mapped;
  return MappedTensor::stored(array, layout_of(array).shape, *arrays[array].dtype, key);
}

int Manifest::add_unstored(const Dims& shape, Array array) {
  array.layout = static_cast<int>(layouts.size());
  layouts.push_back({.shape = shape, .pieces = {}, .holders = {}});
  arrays.push_back(std::move(array));
  return static_cast<int>(arrays.size()) - 1;
}

int Manifest::add_mapped(MappedTensor tensor) {
  const auto mapped = std::make_shared<const MappedTensor>(std::move(tensor));
  return add_unstored(mapped->shape, {.dtype = mapped->dtype, .mapped = mapped});
}

int Manifest::quantized_source(int array) const {
  if (!arrays[array].mapped) return arrays[array].scales == kNone ? kNone : array;
  for (const MappedPart& part : arrays[array].mapped->parts) {
    if (part.array != kNone && !part.scaling && arrays[part.array].scales != kNone)
      return part.array;
  }
  return kNone;
}

std::vector<std::string> Manifest::names_in_files(const std::set<int>& numbers) const {
  const std::vector<std::string> all = array_names();
  std::vector<std::string> names;
  // Of millions of pieces, most are ruled out more cheaply by their writer.
  std::vector<bool> is_writer(world_size);
  for (const int file : numbers) {
    if (format == Format::Native) is_writer[files[file].stream.rank] = true;
  }
  for_each_piece([&](PieceId piece) {
    if (format == Format::Native && !is_writer[stream_of(piece).rank]) return;
    if (numbers.contains(file_of(piece)) && (names.empty() || names.back() != all[piece.array])) {
      names.push_back(all[piece.array]);
    }
  });
  return names;
}

void Manifest::require_readable(int array) const {
  const Array& one = arrays[array];
  if (one.is_readable()) return;
  const std::string key = key_of_array(nodes, array);
  if (!one.refusal.empty())
    fail({.code = one.refusal_code, .key = key}, in_quotes(key), " ", one.refusal);
  fail({.code = ErrorCode::Unsupported, .key = key}, in_quotes(key), " has the dtype ",
       one.unknown_dtype,
       ", which this shardkeep does not know; the other keys can be read, so leave it out, or "
       "upgrade shardkeep");
}

std::string describe_holders(const Manifest& manifest, const std::vector<int>& versions) {
  std::string text;
  std::set<int> listed;
  for (std::size_t i = 0; i < std::min(versions.size(), limits::kItemsInMessage); ++i) {
    const Ranks& ranks = manifest.holder_sets[manifest.nodes[versions[i]].holders];
    const bool is_again = std::ranges::includes(listed, ranks);
    listed.insert(ranks.begin(), ranks.end());
    text += concat(i == 0 ? "" : " | ", is_again ? "other devices of " : "", name_ranks(ranks));
  }
  return concat(versions.size(), " versions (", text,
                versions.size() > limits::kItemsInMessage ? " | ...)" : ")");
}

}  // namespace shardkeep
