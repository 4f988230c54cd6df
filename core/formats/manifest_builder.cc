// Numbers the files, arrays and layouts of a foreign checkpoint.
#include "formats/manifest_builder.h"

#include <algorithm>
#include <numeric>

#include "base/error.h"
#include "formats/dcp/flat_names.h"

namespace shardkeep {

ManifestBuilder::ManifestBuilder(Format format, Manifest begun) : out_(std::move(begun)) {
  out_.format = format;
  for (const DataFile& file : out_.files) files_.emplace(file.name, files_.size());
  for (Node& node : out_.nodes) tree_.add(std::move(node));
}

void ManifestBuilder::set_world_size(int ranks) {
  world_size_ = ranks;
  Ranks all(ranks);
  std::iota(all.begin(), all.end(), 0);
  holder_sets_ = {{std::move(all), 0}};
}

int ManifestBuilder::use_holders(const Ranks& ranks) {
  return holder_sets_.try_emplace(ranks, holder_sets_.size()).first->second;
}

int ManifestBuilder::use_file(const std::string& name, std::int64_t end) {
  const auto [entry, is_new] = files_.try_emplace(name, files_.size());
  if (is_new) out_.files.push_back({.name = name});
  DataFile& file = out_.files[entry->second];
  file.size = std::max(file.size, end);
  return entry->second;
}

int ManifestBuilder::add_tensor(const std::string& name, const DType& dtype, const Dims& shape,
                                Placements pieces) {
  const auto fits = [&](const auto& piece) { return lies_within(piece.first, shape); };
  if (!is_valid_shape(shape) || !std::ranges::all_of(pieces, fits)) {
    fail({.code = ErrorCode::Damaged, .key = name}, "it is damaged: a part of ", in_quotes(name),
         " lies outside its shape ", shape_text(shape));
  }
  std::erase_if(pieces, [](const auto& piece) { return piece.first.empty(); });
  return add_array({.dtype = &dtype}, shape, std::move(pieces));
}

int ManifestBuilder::add_unreadable(const std::string& name, const std::string& unknown_dtype,
                                    const Dims& shape) {
  const int array = add_tensor(name, dtype_named("uint8"), shape, {});
  out_.arrays[array].unknown_dtype = unknown_dtype.empty() ? "?" : unknown_dtype;
  return array;
}

int ManifestBuilder::add_value(Placement placement) {
  const Dims shape{std::max<std::int64_t>(placement.extent.bytes, 1)};
  placement.form = Placement::Form::Pickled;
  Placements pieces;
  pieces.emplace(Box::whole(shape), std::move(placement));
  return add_array({.dtype = &dtype_named("uint8"), .is_value = true}, shape, std::move(pieces));
}

int ManifestBuilder::add_refused(ErrorCode code, std::string why, const DType* dtype,
                                 const Dims& shape) {
  if (!is_valid_shape(shape)) fail_damaged("it is damaged: a tensor has an impossible shape");
  return add_array({.dtype = dtype == nullptr ? &dtype_named("uint8") : dtype,
                    .is_value = dtype == nullptr,
                    .refusal = std::move(why),
                    .refusal_code = code},
                   shape, {});
}

int ManifestBuilder::add_node(int parent, const Key& key, Node node) {
  node.parent = parent;
  node.key = key;
  const int number = tree_.add(std::move(node));
  if (number != kNone) return number;
  const std::string name =
      parent == 0 ? key.text : concat(dotted_name(tree_.nodes(), parent), ".", key.text);
  fail({.code = ErrorCode::Conflict, .key = name}, "the key ", in_quotes(key.text),
       " is there twice");
}

int ManifestBuilder::add_array(Array array, const Dims& shape, Placements pieces) {
  pieces_.spend(std::ssize(pieces));
  Layout layout{.shape = shape, .pieces = {}, .holders = {}};
  layout.holders.append_run(0, 0, static_cast<int>(pieces.size()));
  std::vector<Box> boxes;
  for (auto& [box, placement] : pieces) {
    bytes_.spend(box.elements() * array.dtype->size);
    boxes.push_back(box);
    array.placements.push_back(std::move(placement));
  }
  layout.pieces = Pieces::of(shape, std::move(boxes));
  const auto [entry, is_new] = layouts_.try_emplace(std::move(layout), out_.layouts.size());
  if (is_new) out_.layouts.push_back(entry->first);
  array.layout = entry->second;
  out_.arrays.push_back(std::move(array));
  return static_cast<int>(out_.arrays.size()) - 1;
}

Node ManifestBuilder::leaf(int array) const {
  if (out_.arrays[array].is_value) return {.kind = NodeKind::Value, .array = array};
  return {.kind = NodeKind::Tensor, .type = "torch", .array = array};
}

Manifest ManifestBuilder::finish() {
  out_.world_size = world_size_;
  out_.holder_sets.resize(holder_sets_.size());
  for (const auto& [ranks, number] : holder_sets_) out_.holder_sets[number] = ranks;
  out_.nodes = tree_.finish();
  for (Node& node : out_.nodes) {
    if (node.holders == kNone) node.holders = 0;
  }
  if (!traits_of(out_.format).records_dcp_names) assign_dcp_names(out_);
  return std::move(out_);
}

}  // namespace shardkeep
