#include "tools/convert/model_record.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <set>
#include <unordered_map>

#include "base/budget.h"
#include "formats/file_kind.h"
#include "formats/json_bounds.h"
#include "formats/safetensors/safetensors.h"
#include "manifest/file_names.h"

namespace shardkeep {
namespace {

using RecordJson = nlohmann::json;

constexpr std::string_view kRecordNote = "model ";

/// A name, cut around its last part that is a number: "experts.", 7, ".weight".
struct NumberedName {
  std::string before;
  std::int64_t number = 0;
  std::string after;

  static std::optional<NumberedName> of(const std::string& name) {
    for (std::size_t end = name.size(); end > 0 && end != std::string::npos;) {
      const std::size_t dot = name.rfind('.', end - 1);
      const std::size_t start = dot + 1;
      const std::string digits = name.substr(start, end - start);
      if (digits.size() < 10 && is_number(digits) && concat(std::stoll(digits)) == digits)
        return NumberedName{name.substr(0, start), std::stoll(digits), name.substr(end)};
      end = dot;
    }
    return std::nullopt;
  }
  [[nodiscard]] std::string plus(std::int64_t more) const {
    return concat(before, number + more, after);
  }
};

/// The tensor that takes the same from `rows` further along its sources' first axis. A model's
/// experts form such a series, which the record has just once.
MappedTensor further_along(MappedTensor tensor, std::int64_t rows) {
  for (MappedPart& part : tensor.parts) {
    if (part.array != kNone && !part.map.source_origin.empty()) part.map.source_origin[0] += rows;
  }
  return tensor;
}

RecordJson encode_parts(const MappedTensor& tensor) {
  RecordJson parts = RecordJson::array();
  for (const MappedPart& part : tensor.parts) {
    RecordJson loops = RecordJson::array();
    for (const auto& [count, source, result] : part.map.loops)
      loops.push_back({count, source.axis, source.distance, result.axis, result.distance});
    parts.push_back({part.array, part.map.source_origin, part.map.result_origin, loops});
  }
  return parts;
}

RecordJson encode_outputs(const ModelRecord& record) {
  RecordJson outputs = RecordJson::array();
  // By the name that would continue a series: its place in `outputs`, and its first tensor.
  std::unordered_map<std::string, std::pair<std::size_t, const MappedTensor*>> open_series;
  for (const auto& [name, tensor] : record.outputs) {
    if (const int input = tensor.whole_array();
        input != kNone && record.inputs[input].shape == tensor.shape) {
      outputs.push_back(RecordJson::array({name, input}));
      continue;
    }
    std::pair series(outputs.size(), &tensor);
    const auto found = open_series.find(name);
    const auto count = found == open_series.end() ? 0 : outputs[found->second.first][3].get<int>();
    if (count > 0 && further_along(*found->second.second, count).is_same_as(tensor)) {
      series = found->second;
      outputs[series.first][3] = count + 1;
    } else {
      outputs.push_back({name, tensor.shape, encode_parts(tensor), 1});
    }
    if (const auto numbered = NumberedName::of(name)) open_series[numbered->plus(1)] = series;
  }
  return outputs;
}

void require_sound(bool holds) {
  if (!holds) fail_damaged("the manifest's record of the model is malformed");
}

/// Throws unless one side of a map from a file lies within a tensor of this shape.
void require_side_within(const BoxMap& map, Side side, const Dims& shape) {
  Dims last = side == Side::Source ? map.source_origin : map.result_origin;
  require_sound(lies_within({.offsets = last, .sizes = Dims(last.size(), 1)}, shape));
  for (const BoxMap::Loop& loop : map.loops) {
    const auto [axis, distance] = loop.on(side);
    require_sound(axis < shape.size() && distance > 0 && loop.count > 1 &&
                  loop.count - 1 <= (shape[axis] - 1 - last[axis]) / distance);
    last[axis] += (loop.count - 1) * distance;
  }
}

/// Throws unless the parts stay within their tensors, and have as many elements as the result.
void require_sound_parts(const MappedTensor& tensor,
                         const std::vector<ModelRecord::Input>& inputs) {
  require_sound(is_valid_shape(tensor.shape));
  std::int64_t left = Box::whole(tensor.shape).elements();
  for (const MappedPart& part : tensor.parts) {
    require_sound(part.array >= kNone && part.array < std::ssize(inputs));
    require_side_within(part.map, Side::Result, tensor.shape);
    if (part.array != kNone) require_side_within(part.map, Side::Source, inputs[part.array].shape);
    std::int64_t room = left;
    for (const BoxMap::Loop& loop : part.map.loops) room /= loop.count;
    require_sound(room > 0);
    left -= part.map.elements();
  }
  require_sound(left == 0);
}

MappedPart decode_part(const RecordJson& json) {
  MappedPart part{
      .array = json.at(0).get<int>(),
      .map = {.source_origin = json.at(1).get<Dims>(), .result_origin = json.at(2).get<Dims>()}};
  for (const RecordJson& loop : json.at(3)) {
    part.map.loops.push_back(
        {.count = loop.at(0).get<std::int64_t>(),
         .source = {loop.at(1).get<std::size_t>(), loop.at(2).get<std::int64_t>()},
         .result = {loop.at(3).get<std::size_t>(), loop.at(4).get<std::int64_t>()}});
  }
  if (part.array != kNone) return part;
  // Zeros have no source, so that side is made a copy of the other.
  part.kind = MappedPart::Kind::Zeros;
  part.map.source_origin = part.map.result_origin;
  for (BoxMap::Loop& loop : part.map.loops) loop.source = loop.result;
  return part;
}

void decode_output(const RecordJson& json, ModelRecord& record, Budget& parts) {
  const auto name = json.at(0).get<std::string>();
  if (json.size() == 2) {
    const auto input = json.at(1).get<int>();
    require_sound(input >= 0 && input < std::ssize(record.inputs));
    MappedTensor& whole = record.outputs
                              .emplace_back(name, MappedTensor::filler(MappedPart::Kind::Stored,
                                                                       record.inputs[input].shape))
                              .second;
    for (MappedPart& part : whole.parts) part.array = input;
    return;
  }
  MappedTensor first{.shape = json.at(1).get<Dims>()};
  for (const RecordJson& part : json.at(2)) first.parts.push_back(decode_part(part));
  const auto count = json.at(3).get<std::int64_t>();
  const auto numbered = NumberedName::of(name);
  require_sound(count == 1 || (count > 1 && numbered));
  for (std::int64_t i = 0; i < count; ++i) {
    parts.spend(1 + std::ssize(first.parts));
    record.outputs.emplace_back(numbered ? numbered->plus(i) : name, further_along(first, i));
    require_sound_parts(record.outputs.back().second, record.inputs);
  }
}

ModelRecord decode_record(const RecordJson& json) {
  ModelRecord record{.within = json.at("within").get<std::string>(),
                     .is_adapter = json.at("adapter").get<bool>(),
                     .files = json.at("files").get<decltype(ModelRecord::files)>(),
                     .refusal = json.at("refusal").get<std::string>()};
  for (const auto& [name, text] : record.files) require_name_within(name);
  for (const RecordJson& input : json.at("inputs")) {
    record.inputs.push_back({.name = input.at(0).get<std::string>(),
                             .shape = input.at(1).get<Dims>(),
                             .tied_to = input.at(2).get<int>(),
                             .float32_under = input.at(3).get<std::vector<std::string>>()});
    const ModelRecord::Input& added = record.inputs.back();
    require_sound(is_valid_shape(added.shape) && added.tied_to >= kNone &&
                  added.tied_to < std::ssize(json.at("inputs")));
  }
  Budget parts(limits::kEntries, "parts in the record of a model");
  for (const RecordJson& output : json.at("outputs")) decode_output(output, record, parts);
  return record;
}

}  // namespace

std::string ModelRecord::to_note() const {
  RecordJson json{
      {"within", within},   {"adapter", is_adapter},         {"files", files},
      {"refusal", refusal}, {"inputs", RecordJson::array()}, {"outputs", encode_outputs(*this)}};
  for (const Input& input : inputs)
    json["inputs"].push_back({input.name, input.shape, input.tied_to, input.float32_under});
  return concat(kRecordNote,
                json.dump(-1, ' ', /*ensure_ascii=*/true, RecordJson::error_handler_t::replace));
}

bool ModelRecord::is_note(std::string_view note) { return note.starts_with(kRecordNote); }

ModelRecord ModelRecord::from_note(std::string_view note) {
  try {
    return decode_record(RecordJson::parse(bounded_json(note.substr(kRecordNote.size()))));
  } catch (const RecordJson::exception&) {
    fail_damaged("the manifest's record of the model is malformed");
  }
}

void ModelRecord::merge(const ModelRecord& other) {
  if (refusal.empty()) refusal = other.refusal;
  std::unordered_map<std::string, int> positions;
  for (int i = 0; i < std::ssize(inputs); ++i) positions.emplace(inputs[i].name, i);
  const auto first_new = static_cast<int>(inputs.size());
  std::vector<int> renumbered;
  for (const Input& input : other.inputs) {
    const auto [found, is_new] = positions.emplace(input.name, inputs.size());
    if (is_new) inputs.push_back(input);
    renumbered.push_back(found->second);
  }
  for (Input& input : std::span(inputs).subspan(first_new)) {
    if (input.tied_to != kNone) input.tied_to = renumbered[input.tied_to];
  }
  std::set<std::string> known;
  for (const auto& [name, tensor] : outputs) known.insert(name);
  for (const auto& output : other.outputs) {
    if (known.contains(output.first)) continue;
    for (MappedPart& part : outputs.emplace_back(output).second.parts) {
      if (part.array != kNone) part.array = renumbered[part.array];
    }
  }
}

}  // namespace shardkeep
