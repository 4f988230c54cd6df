// Numbers the files, arrays and layouts of a foreign checkpoint.
#include "formats/manifest_builder.h"

#include <algorithm>

#include "base/error.h"
#include "formats/dcp/flat_names.h"

namespace shardkeep {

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

int ManifestBuilder::add_array(Array array, const Dims& shape, Placements pieces) {
  Layout layout{.shape = shape, .pieces = {}, .holders = {}};
  layout.holders.append_run(0, 0, static_cast<int>(pieces.size()));
  std::vector<Box> boxes;
  for (auto& [box, placement] : pieces) {
    bytes_.spend(box.elements() * array.dtype->size);
    boxes.push_back(box);
    array.placements.push_back(std::move(placement));
  }
  layout.pieces = Pieces::of(shape, std::move(boxes));
  const auto [entry, is_new] = layouts_.try_emplace(std::move(layout), layouts_.size());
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
  out_.world_size = 0;  // unknown, and so unlike that of any load
  out_.holder_sets = {{0}};
  out_.nodes = tree_.finish();
  for (Node& node : out_.nodes) node.holders = 0;
  if (!traits_of(out_.format).records_dcp_names) assign_dcp_names(out_);
  return std::move(out_);
}

}  // namespace shardkeep
