#include "load/map/quantized.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <set>
#include <unordered_map>

#include "base/bytes.h"
#include "base/error.h"
#include "formats/model_folder.h"
#include "geometry/cast.h"

namespace shardkeep {
namespace {

constexpr std::string_view kFp8Scales = "_scale_inv";
constexpr std::int64_t kMxBlock = 32;

/// `name` with another ending, if it has this one. Otherwise "".
std::string with_ending(const std::string& name, std::string_view from, std::string_view to) {
  return name.ends_with(from) ? concat(name.substr(0, name.size() - from.size()), to) : "";
}

/// The names that the scales of a weight have under the usual quantizers.
std::vector<std::string> scale_names(const std::string& name) {
  return {concat(name, kFp8Scales),
          with_ending(name, "blocks", "scales"),
          name + "_scale",
          name + ".absmax",
          with_ending(name, "weight", "scale"),
          with_ending(name, "weight", "SCB"),
          with_ending(name, "weight_packed", "weight_scale"),
          with_ending(name, "qweight", "scales")};
}

bool may_be_quantized(const DType& dtype) {
  return (dtype.size == 1 && dtype.kind != DType::Kind::Bool) || dtype.name == "int32";
}

/// Whether a scale is stored as just an exponent.
bool is_exponent(const DType& dtype) {
  return dtype.name == "uint8" || dtype.name == "float8_e8m0fnu";
}

[[noreturn]] void fail_to_dequantize(const MappedTensor& weight, const std::string& why) {
  fail({.code = ErrorCode::Unsupported, .key = weight.label}, "cannot dequantize ",
       in_quotes(weight.label), ": ", why);
}

/// The numbers in the config's "weight_block_size". Empty if it has none.
Dims stated_block(std::string_view config) {
  const std::vector<std::size_t> starts = config_values(config, "weight_block_size");
  if (starts.empty() || config[starts.front()] != '[') return {};
  std::istringstream list(std::string(config.substr(starts.front() + 1, 200)));
  Dims sizes;
  char separator = ',';
  for (std::int64_t size = 0; separator == ',' && list >> size >> separator;) sizes.push_back(size);
  return sizes;
}

/// The size of a block on each axis. The shapes alone cannot tell it, as the last block of an axis
/// may be short, unless an axis has just one scale or one for each element.
Dims fp8_block(const MappedTensor& weight, const MappedTensor& scales, const Dims& stated) {
  const std::size_t axes = weight.shape.size();
  if (Box::whole(scales.shape).elements() == 1 && scales.shape.size() <= axes) return weight.shape;
  const std::string misfit = concat("its scales have the shape ", shape_text(scales.shape));
  if (scales.shape.size() != axes) fail_to_dequantize(weight, misfit);
  Dims block;
  for (std::size_t axis = 0; axis < axes; ++axis) {
    const std::int64_t size = weight.shape[axis];
    const std::int64_t count = scales.shape[axis];
    const std::size_t from_end = axes - axis;
    const std::int64_t given = from_end <= stated.size() ? stated[stated.size() - from_end] : 0;
    if (count == 1 || count == size) {
      block.push_back(count == 1 ? size : 1);
    } else if (given > 0 && given < size && ceil_div(size, given) == count) {
      block.push_back(given);
    } else {
      fail_to_dequantize(weight, misfit +
                                     ", and no weight_block_size in a config.json beside the "
                                     "weights agrees with that");
    }
  }
  return block;
}

MappedTensor scaled(const MappedTensor& weight, const Dims& shape, const Scaling& scaling) {
  MappedTensor tensor =
      MappedTensor::stored(weight.whole_array(), shape, dtype_named("bfloat16"), weight.label);
  for (MappedPart& part : tensor.parts) part.scaling = scaling;
  return tensor;
}

/// For a stack of experts, transformers' models have the last two axes the other way round.
MappedTensor from_mxfp4(const MappedTensor& blocks, const MappedTensor& scales, bool transposes) {
  Dims shape = scales.shape;
  shape.push_back(kMxBlock / 2);
  if (blocks.shape != shape || shape.size() < 2 || !is_exponent(*scales.dtype))
    fail_to_dequantize(blocks, "its shape and its scales are not those of MXFP4");
  shape.back() = kMxBlock;
  Dims block(shape.size(), 1);
  block.back() = kMxBlock;
  Dims rows = scales.shape;
  rows.back() *= kMxBlock;
  const MappedTensor tensor =
      scaled(blocks, shape, {.scales = scales.whole_array(), .block = block, .is_fp4 = true})
          .reshape(rows);
  return transposes && rows.size() == 3 ? tensor.permute({0, 2, 1}) : tensor;
}

/// The dequantized tensor, under its name.
NamedTensors::value_type dequantized(const MappedTensor& weight, const MappedTensor& scales,
                                     const Dims& stated) {
  const std::string& name = weight.label;
  const bool has_usable_scales =
      is_exponent(*scales.dtype) || scales.dtype->kind == DType::Kind::Float;
  if (weight.dtype->kind == DType::Kind::Float && has_usable_scales &&
      scales.label == concat(name, kFp8Scales)) {
    const Scaling scaling{.scales = scales.whole_array(),
                          .block = fp8_block(weight, scales, stated)};
    return {name, scaled(weight, weight.shape, scaling)};
  }
  if (weight.dtype->name == "uint8" && name.ends_with("_blocks")) {
    return {with_ending(name, "_blocks", ""), from_mxfp4(weight, scales, /*transposes=*/true)};
  }
  if (weight.dtype->name == "uint8" && name.ends_with(".blocks")) {
    return {with_ending(name, ".blocks", ""), from_mxfp4(weight, scales, /*transposes=*/false)};
  }
  fail_to_dequantize(
      weight, concat("it is ", weight.dtype->name, " with the scales ", in_quotes(scales.label),
                     ", but shardkeep knows only FP8 blocks and MXFP4; dequantize "
                     "it with the library that quantized it"));
}

/// The elements of a packed view as float32.
std::vector<float> scale_values(const View& scales) {
  std::vector<float> values(scales.box.elements());
  if (!is_exponent(*scales.dtype)) {
    std::byte* out = std::as_writable_bytes(std::span(values)).data();
    copy_box(scales, View::packed(scales.box, dtype_named("float32"), out), scales.box);
    return values;
  }
  for (std::size_t i = 0; i < values.size(); ++i) {
    const int code = std::to_integer<int>(scales.data[i]);
    values[i] =
        code == 255 ? std::numeric_limits<float>::quiet_NaN() : std::ldexp(1.0F, code - 127);
  }
  return values;
}

/// The value of each of the 256 bytes of an 8-bit float.
std::array<float, 256> byte_values(const DType& dtype) {
  std::array<std::byte, 256> codes{};
  for (std::size_t i = 0; i < codes.size(); ++i) codes.at(i) = static_cast<std::byte>(i);
  std::array<float, 256> values{};
  cast_row(
      {codes.data(), 1, &dtype},
      {std::as_writable_bytes(std::span(values)).data(), sizeof(float), &dtype_named("float32")},
      std::ssize(codes));
  return values;
}

void compute_fp4(const View& stored, const std::vector<float>& factors, std::byte* out) {
  constexpr std::array kValues{0.0F,  0.5F,  1.0F,  1.5F,  2.0F,  3.0F,  4.0F,  6.0F,
                               -0.0F, -0.5F, -1.0F, -1.5F, -2.0F, -3.0F, -4.0F, -6.0F};
  const std::int64_t bytes = stored.bytes();
  for (std::int64_t i = 0; i < bytes; ++i, out += 2 * sizeof(float)) {
    const auto code = std::to_integer<unsigned>(stored.data[i]);
    const float factor = factors[i / (kMxBlock / 2)];
    store_as(out, std::array{kValues.at(code & 15U) * factor, kValues.at(code >> 4U) * factor});
  }
}

void compute_fp8(const Dims& block, const View& stored, const Box& scales,
                 const std::vector<float>& factors, std::byte* out) {
  const std::array<float, 256> values = byte_values(*stored.dtype);
  const Box& box = stored.box;
  const std::int64_t elements = box.elements();
  // Each turn does a run of elements along the last axis that lie in one block.
  for (std::int64_t at = 0; at < elements;) {
    std::int64_t rest = at;
    std::int64_t scale = 0;
    std::int64_t scale_stride = 1;
    std::int64_t run = 1;
    for (std::size_t axis = box.axes(); axis-- > 0; rest /= box.sizes[axis]) {
      const std::int64_t position = box.offsets[axis] + (rest % box.sizes[axis]);
      if (axis + 1 == box.axes())
        run = std::min(box.end(axis), round_up(position + 1, block[axis])) - position;
      if (axis >= scales.axes()) continue;
      scale += ((position / block[axis]) - scales.offsets[axis]) * scale_stride;
      scale_stride *= scales.sizes[axis];
    }
    for (const std::int64_t end = at + run; at < end; ++at, out += sizeof(float))
      store_as(out, values.at(std::to_integer<std::size_t>(stored.data[at])) * factors[scale]);
  }
}

}  // namespace

void mark_quantized(Manifest& manifest) {
  const auto is_narrow = [](const Array& array) {
    return !array.is_value && may_be_quantized(*array.dtype);
  };
  if (std::ranges::none_of(manifest.arrays, is_narrow)) return;
  std::unordered_map<std::string, int> arrays;
  for (int i = 1; i < std::ssize(manifest.nodes); ++i) {
    const Node& node = manifest.nodes[i];
    // The few narrow tensors of most checkpoints are the states of random generators.
    const std::string& key = node.key.text;
    const bool is_scale =
        key.find("scale") != std::string::npos || key.ends_with("SCB") || key.ends_with("absmax");
    if (node.kind == NodeKind::Tensor && (is_scale || is_narrow(manifest.arrays[node.array])))
      arrays.emplace(dotted_name(manifest.nodes, i), node.array);
  }
  for (const auto& [name, array] : arrays) {
    if (!is_narrow(manifest.arrays[array])) continue;
    for (const std::string& scales : scale_names(name)) {
      const auto found = arrays.find(scales);
      if (found == arrays.end()) continue;
      manifest.arrays[array].scales = found->second;
      break;
    }
  }
}

NamedTensors dequantize(const Manifest& manifest, NamedTensors tensors, std::string_view config) {
  std::unordered_map<int, MappedTensor> by_array;
  for (const auto& [name, tensor] : tensors) by_array.emplace(tensor.whole_array(), tensor);
  const Dims stated = stated_block(config);
  std::set<std::string> obsolete;
  for (auto& one : tensors) {
    const int array = one.second.whole_array();
    if (array == kNone || manifest.arrays[array].scales == kNone) continue;
    const auto scales = by_array.find(manifest.arrays[array].scales);
    if (scales == by_array.end()) fail_to_dequantize(one.second, "its scales cannot be read");
    // The scales of a layer's inputs serve only a quantized model too.
    obsolete.insert({scales->second.label, with_ending(one.first, "weight", "input_scale"),
                     with_ending(one.first, "weight", "activation_scale"),
                     one.first + "_activation_scale"});
    one = dequantized(one.second, scales->second, stated);
  }
  obsolete.erase("");
  std::erase_if(tensors, [&](const auto& one) { return obsolete.contains(one.first); });
  return tensors;
}

QuantizedBoxes QuantizedBoxes::of(const Manifest& manifest, const Scaling& scaling, Box box) {
  if (scaling.is_fp4) {
    box.offsets.back() = 0;
    box.sizes.back() = kMxBlock;
  }
  QuantizedBoxes boxes{.elements = box, .stored = box, .scales = {}};
  if (scaling.is_fp4) boxes.stored.sizes.back() /= 2;
  for (std::size_t axis = 0; axis < manifest.layout_of(scaling.scales).shape.size(); ++axis) {
    const std::int64_t first = box.offsets[axis] / scaling.block[axis];
    boxes.scales.offsets.push_back(first);
    boxes.scales.sizes.push_back(ceil_div(box.end(axis), scaling.block[axis]) - first);
  }
  return boxes;
}

void compute_dequantized(const Scaling& scaling, const View& stored, const View& scales,
                         const View& out) {
  const std::vector<float> factors = scale_values(scales);
  if (scaling.is_fp4) {
    compute_fp4(stored, factors, out.data);
  } else {
    compute_fp8(scaling.block, stored, scales.box, factors, out.data);
  }
}

}  // namespace shardkeep
