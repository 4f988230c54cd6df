// Parses the two versions of zarr's metadata into one form.
#include "formats/orbax/zarr.h"

#include <algorithm>
#include <map>

#include "base/budget.h"
#include "base/bytes.h"
#include "formats/orbax/json.h"

namespace shardkeep {
namespace {

[[noreturn]] void fail_for_feature(const std::string& feature) {
  fail(ErrorCode::Unsupported, "it is stored with ", feature,
       ", which shardkeep does not read; restore it with Orbax, and save it with Orbax's defaults");
}

Dims zarr_shape(const OrbaxJson& list) {
  require_within(std::ssize(list), limits::kDimensions, "dimensions");
  Dims shape;
  for (const OrbaxJson& size : list.get_ref<const OrbaxJson::array_t&>()) {
    if (!size.is_number_integer()) fail_damaged("it is damaged: a size is no whole number");
    shape.push_back(size.get<std::int64_t>());
  }
  if (!is_valid_shape(shape)) fail_damaged("it is damaged: it has an impossible shape");
  return shape;
}

/// Turns a NumPy type string, such as "<f4", into a name. Others, such as "bfloat16", are names.
std::string zarr2_dtype(const std::string& text) {
  static const std::map<std::string, std::string> kNames{
      {"|b1", "bool"},      {"|i1", "int8"},       {"|u1", "uint8"},   {"<i2", "int16"},
      {"<u2", "uint16"},    {"<i4", "int32"},      {"<u4", "uint32"},  {"<i8", "int64"},
      {"<u8", "uint64"},    {"<f2", "float16"},    {"<f4", "float32"}, {"<f8", "float64"},
      {"<c8", "complex64"}, {"<c16", "complex128"}};
  const auto found = kNames.find(text);
  return found == kNames.end() ? text : found->second;
}

ZarrArray parse_zarr2(const OrbaxJson& json) {
  const OrbaxJson& compressor = json.at("compressor");
  if (!compressor.is_null() && compressor.at("id") != "zstd")
    fail_for_feature("the compressor " + compressor.at("id").get<std::string>());
  if (!json.value("filters", OrbaxJson()).empty()) fail_for_feature("filters");
  if (json.at("order") != "C") fail_for_feature("column-major order");
  return {.dtype = json.at("dtype").is_string() ? zarr2_dtype(json.at("dtype")) : "a record",
          .shape = zarr_shape(json.at("shape")),
          .chunk_shape = zarr_shape(json.at("chunks")),
          .is_compressed = !compressor.is_null(),
          .separator = json.value("dimension_separator", ".")};
}

/// Takes in a list of codecs, which must be "bytes" and then perhaps "zstd".
void read_element_codecs(const OrbaxJson& codecs, ZarrArray& array) {
  for (const OrbaxJson& codec : codecs) {
    const std::string name = codec.at("name");
    const OrbaxJson options = codec.value("configuration", OrbaxJson::object());
    if (name == "bytes" && options.value("endian", "little") == "little") continue;
    if (name != "zstd" || array.is_compressed) fail_for_feature("the codec " + name);
    array.is_compressed = true;
  }
}

/// Takes in the options of the codec "sharding_indexed".
void read_sharding_codec(const OrbaxJson& options, ZarrArray& array) {
  constexpr std::int64_t kIndexEntryBytes = 16;  // an offset and a size
  if (zarr_shape(options.at("chunk_shape")) != array.chunk_shape)
    fail_for_feature("several chunks in each shard of zarr3");
  if (options.value("index_location", "end") != "end") fail_for_feature("an index before the data");
  read_element_codecs(options.at("codecs"), array);
  array.trailer_bytes = kIndexEntryBytes;
  for (const OrbaxJson& codec : options.at("index_codecs")) {
    if (codec.at("name") == "crc32c") array.trailer_bytes += std::int64_t{sizeof(std::uint32_t)};
  }
}

ZarrArray parse_zarr3(const OrbaxJson& json) {
  const OrbaxJson& keys = json.at("chunk_key_encoding");
  const bool has_default_keys = keys.at("name") == "default";
  ZarrArray array{
      .dtype =
          json.at("data_type").is_string() ? json.at("data_type").get<std::string>() : "a record",
      .shape = zarr_shape(json.at("shape")),
      .chunk_shape = zarr_shape(json.at("chunk_grid").at("configuration").at("chunk_shape")),
      .key_prefix = has_default_keys ? "c" : "",
      .separator = keys.value("configuration", OrbaxJson::object())
                       .value("separator", has_default_keys ? "/" : ".")};
  const OrbaxJson& codecs = json.at("codecs");
  if (codecs.size() == 1 && codecs.at(0).at("name") == "sharding_indexed") {
    read_sharding_codec(codecs.at(0).at("configuration"), array);
  } else {
    read_element_codecs(codecs, array);
  }
  return array;
}

}  // namespace

ZarrArray ZarrArray::parse(const std::string& metadata, bool is_zarr3) {
  ZarrArray array;
  read_json(metadata, [&](const OrbaxJson& json) {
    array = is_zarr3 ? parse_zarr3(json) : parse_zarr2(json);
  });
  if (array.chunk_shape.size() != array.shape.size() || Box::whole(array.chunk_shape).empty() ||
      (array.separator != "." && array.separator != "/")) {
    fail_damaged("it is damaged: its chunks do not fit its shape");
  }
  return array;
}

Dims ZarrArray::grid() const {
  Dims counts(shape.size());
  std::ranges::transform(shape, chunk_shape, counts.begin(), ceil_div);
  return counts;
}

Dims ZarrArray::position_of(std::int64_t chunk) const {
  Dims position = grid();
  for (std::size_t axis = position.size(); axis-- > 0;) {
    const std::int64_t count = std::exchange(position[axis], chunk % position[axis]);
    chunk /= count;
  }
  return position;
}

std::string ZarrArray::key_of(std::int64_t chunk) const {
  std::string key = key_prefix;
  for (const std::int64_t index : position_of(chunk))
    key += (key.empty() ? "" : separator) + std::to_string(index);
  return key.empty() ? "0" : key;  // a scalar of zarr2
}

Box ZarrArray::box_of(std::int64_t chunk) const {
  Box box{.offsets = position_of(chunk), .sizes = chunk_shape};
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    box.offsets[axis] *= chunk_shape[axis];
    box.sizes[axis] = std::min(box.sizes[axis], shape[axis] - box.offsets[axis]);
  }
  return box;
}

}  // namespace shardkeep
