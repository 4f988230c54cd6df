// Checks the headers of safetensors files, and merges them into a manifest.
#include "formats/safetensors/safetensors.h"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>
#include <set>

#include "base/budget.h"
#include "formats/file_kind.h"
#include "formats/json_bounds.h"
#include "geometry/view.h"

namespace shardkeep {
namespace {

using Json = nlohmann::json;
using NamePair = std::pair<std::string_view, std::string_view>;

constexpr std::int64_t kHeaderOffset = 8;
constexpr auto kDTypeNames = std::to_array<NamePair>({
    {"F32", "float32"},
    {"BF16", "bfloat16"},
    {"F16", "float16"},
    {"F64", "float64"},
    {"BOOL", "bool"},
    {"U8", "uint8"},
    {"U16", "uint16"},
    {"U32", "uint32"},
    {"U64", "uint64"},
    {"I8", "int8"},
    {"I16", "int16"},
    {"I32", "int32"},
    {"I64", "int64"},
    {"C64", "complex64"},
    {"F8_E5M2", "float8_e5m2"},
    {"F8_E4M3", "float8_e4m3fn"},
    {"F8_E5M2FNUZ", "float8_e5m2fnuz"},
    {"F8_E4M3FNUZ", "float8_e4m3fnuz"},
    {"F8_E8M0", "float8_e8m0fnu"},
    {"F4", "float4_e2m1fn_x2"},
});

/// Runs `work`, and reports JSON that is malformed, or lacks a field, as damage.
auto parsing(auto work) {
  try {
    return work();
  } catch (const Json::exception& error) {
    fail_damaged("its JSON is damaged: ", error.what());
  }
}

Json parse(std::string_view text) { return Json::parse(bounded_json(text)); }

Dims integers_in(const Json& json) {
  if (!json.is_array() || !std::ranges::all_of(json, &Json::is_number_integer)) {
    fail_damaged("its header is damaged: a list of integers is missing");
  }
  require_within(std::ssize(json), limits::kDimensions, "dimensions");
  return json.get<Dims>();
}

/// A tensor, as far as the files so far have it.
struct Tensor {
  const DType* dtype = nullptr;  // null if it is unknown
  Dims shape;                    // as far as the pieces reach, for no file has the whole shape
  ManifestBuilder::Placements pieces = {};
  std::string first_file;
  std::string unknown_dtype = {};
};

/// Merges the headers of one checkpoint's files into a manifest.
class FileMerger {
 public:
  /// Adds one file, whose tensors must account for every byte after its header.
  void add(const Header& header) {
    Json json = parse(header.bytes);
    const Json metadata = std::move(json["__metadata__"]);
    json.erase("__metadata__");
    const Json shards = metadata.contains("DCP_SHARDING_INFO")
                            ? parse(metadata["DCP_SHARDING_INFO"].get<std::string>())
                            : Json::object();
    const std::int64_t data_start = kHeaderOffset + std::ssize(header.bytes);
    const int file = builder_.use_file(header.file, header.file_size);
    // safetensors' save_model() leaves tied tensors out, and records each in the metadata.
    for (const auto& [name, stored] : metadata.items()) {
      if (stored.is_string() && name != "format" && json.contains(stored.get<std::string>()))
        aliases_.emplace(name, stored);
    }
    std::multimap<Dims, std::string> in_file_order;
    for (const auto& [name, entry] : json.items()) {
      in_file_order.emplace(integers_in(entry.at("data_offsets")), name);
    }
    std::int64_t filled = 0;
    for (const auto& [range, name] : in_file_order) {
      auto [dtype, box] = describe(json[name]);
      if (dtype == nullptr) {  // all that can be checked is that it has a range of its own
        if (range.size() != 2 || range.front() != filled || range.back() < filled ||
            range.back() > header.file_size - data_start) {
          fail({.code = ErrorCode::Damaged, .key = name},
               "its header is damaged, or it is truncated: ", in_quotes(name),
               " does not fit its byte range");
        }
        find_or_add(
            name,
            {.shape = box.sizes, .first_file = header.file, .unknown_dtype = json[name]["dtype"]});
        filled = range.back();
        continue;
      }
      const View packed = View::packed(box, *dtype, nullptr);
      if (range != Dims{filled, filled + packed.bytes()}) {
        fail({.code = ErrorCode::Damaged, .key = name}, "its header is damaged: ", in_quotes(name),
             " does not fit its byte range");
      }
      if (packed.bytes() > header.file_size - data_start - filled) {
        fail({.code = ErrorCode::Damaged, .key = name}, "it ends within ", in_quotes(name),
             ", so it is truncated");
      }
      if (shards.contains(name)) box.offsets = integers_in(shards[name].at("saved_offsets"));
      add_piece(name, header.file, box,
                {.extent = {.file = file, .offset = data_start + filled, .bytes = packed.bytes()},
                 .elements = {.dtype = dtype, .strides = packed.strides}});
      filled += packed.bytes();
    }
    if (data_start + filled != header.file_size) {
      fail_damaged("it is damaged: it goes on after its last tensor");
    }
  }

  Manifest finish() {
    builder_.tree().add({});
    for (const std::string& name : names_) {
      Tensor& tensor = tensors_[name];
      Node node = builder_.leaf(
          tensor.dtype == nullptr
              ? builder_.add_unreadable(name, tensor.unknown_dtype, tensor.shape)
              : builder_.add_tensor(name, *tensor.dtype, tensor.shape, std::move(tensor.pieces)));
      node.parent = 0;
      node.key = Key::of(name);
      builder_.tree().add(std::move(node));
    }
    Manifest manifest = builder_.finish();
    std::ranges::copy_if(aliases_, std::back_inserter(manifest.aliases),
                         [&](const auto& alias) { return !tensors_.contains(alias.first); });
    return manifest;
  }

 private:
  /// The dtype and the box of a header's entry. The dtype is null if it is unknown.
  static std::pair<const DType*, Box> describe(const Json& entry) {
    const auto& code = entry.at("dtype").get_ref<const std::string&>();
    const auto* known = std::ranges::find(kDTypeNames, code, &NamePair::first);
    Dims shape = integers_in(entry.at("shape"));
    if (!is_valid_shape(shape)) fail_damaged("its header is damaged: a shape is impossible");
    if (known == kDTypeNames.end()) return {nullptr, Box::whole(shape)};
    if (code == "F4" && !shape.empty()) shape.back() /= 2;  // torch counts these in pairs
    return {&dtype_named(known->second), Box::whole(shape)};
  }

  /// The tensor of this name, which is `fresh` if there was none yet.
  Tensor& find_or_add(const std::string& name, const Tensor& fresh) {
    const auto [entry, is_new] = tensors_.try_emplace(name, fresh);
    if (is_new) names_.push_back(name);
    return entry->second;
  }

  void add_piece(const std::string& name, const std::string& file, const Box& box,
                 const Placement& placement) {
    if (!lies_within(box, Dims(box.axes(), limits::kTensorBytes))) {
      fail({.code = ErrorCode::Damaged, .key = name}, "its header is damaged: the offsets of ",
           in_quotes(name), " are impossible");
    }
    const DType* dtype = placement.elements.dtype;
    Tensor& tensor = find_or_add(name, {.dtype = dtype, .shape = box.sizes, .first_file = file});
    if (tensor.dtype != dtype || tensor.shape.size() != box.axes() ||
        (!box.empty() && !tensor.pieces.emplace(box, placement).second)) {
      fail({.code = ErrorCode::Conflict, .key = name}, in_quotes(name), " is also in ",
           tensor.first_file,
           ", so the folder holds files of several checkpoints; remove the stale ones");
    }
    for (std::size_t axis = 0; axis < box.axes() && !box.empty(); ++axis) {
      tensor.shape[axis] = std::max(tensor.shape[axis], box.end(axis));
    }
  }

  ManifestBuilder builder_{Format::Safetensors};
  std::vector<std::string> names_;  // in the order of the files
  std::map<std::string, std::string> aliases_;
  std::map<std::string, Tensor> tensors_;
};

}  // namespace

bool is_safetensors_file(std::string_view head) {
  // The header's length comes first, and the high bytes of that are zero, which text never is.
  return head.size() > 8 && head[7] == '\0' && head[8] == '{';
}

void require_short_safetensors_header(std::int64_t bytes) {
  require_within(bytes, limits::kSafetensorsHeaderBytes,
                 "bytes in the header of a safetensors file");
}

std::string read_safetensors_header(FileReader& file) {
  const auto header_bytes = load_as<std::int64_t>(read_range(file, 0, kHeaderOffset).data());
  if (header_bytes > file.size() - kHeaderOffset) {
    fail_damaged("it ends within its header, so it is truncated");
  }
  require_short_safetensors_header(header_bytes);
  return read_range(file, kHeaderOffset, header_bytes);
}

Manifest read_safetensors(const std::vector<Header>& headers) {
  FileMerger merger;
  for (const Header& header : headers) {
    about_file(header.file, header.path, [&] { parsing([&] { merger.add(header); }); });
  }
  return merger.finish();
}

std::string_view safetensors_code(const DType& dtype) {
  const auto* known = std::ranges::find(kDTypeNames, dtype.name, &NamePair::second);
  return known == kDTypeNames.end() ? "" : known->first;
}

std::map<std::string, std::string> weight_map_in(std::string_view index) {
  return parsing(
      [&] { return parse(index).at("weight_map").get<std::map<std::string, std::string>>(); });
}

std::vector<std::string> files_in_json_index(std::string_view text) {
  return parsing([&] {
    const Json json = parse(text);
    if (!json.contains("weight_map") || json["weight_map"].empty()) {
      fail(ErrorCode::Usage,
           "it is JSON, but no index of weights; pass the folder, or a file of weights");
    }
    std::set<std::string> files;
    for (const Json& file : json["weight_map"]) files.insert(file.get<std::string>());
    std::ranges::for_each(files, require_name_within);
    return std::vector(files.begin(), files.end());
  });
}

}  // namespace shardkeep
