#include "tools/reports.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <nlohmann/json.hpp>

#include "formats/format_table.h"
#include "manifest/file_names.h"

namespace shardkeep {
namespace {

using Json = nlohmann::ordered_json;

/// The length of the well-formed UTF-8 character that `text` starts with, or 0 if there is none.
std::size_t utf8_length(std::string_view text) {
  const auto byte = [&](std::size_t i) { return i < text.size() ? text[i] & 0xFF : 0; };
  const int lead = byte(0);
  if (lead < 0x80) return 1;
  if (lead < 0xC2 || lead > 0xF4) return 0;
  // These are overlong forms, surrogates, and code points above U+10FFFF.
  if ((lead == 0xE0 && byte(1) < 0xA0) || (lead == 0xF0 && byte(1) < 0x90) ||
      (lead == 0xED && byte(1) > 0x9F) || (lead == 0xF4 && byte(1) > 0x8F))
    return 0;
  const std::size_t length = std::countl_one(static_cast<std::uint8_t>(lead));
  for (std::size_t i = 1; i < length; ++i) {
    if ((byte(i) & 0xC0) != 0x80) return 0;
  }
  return length;
}

/// Replaces the strings and numbers that JSON cannot hold, as reports.h describes.
void make_representable(Json& value) {
  if (value.is_structured()) {
    for (Json& item : value) make_representable(item);
  } else if (value.is_number_float()) {
    const auto number = value.get<double>();
    if (std::isinf(number)) value = number > 0 ? "inf" : "-inf";
    if (std::isnan(number)) value = "nan";
  } else if (value.is_string()) {
    std::string text;
    for (std::string_view rest = value.get_ref<const std::string&>(); !rest.empty();) {
      const std::size_t length = utf8_length(rest);
      text += length > 0 ? rest.substr(0, length) : "\\x" + to_hex(rest.front() & 0xFF, 2);
      rest.remove_prefix(std::max<std::size_t>(length, 1));
    }
    value = std::move(text);
  }
}

std::string dump(Json report) {
  make_representable(report);
  return report.dump();
}

// Every field is always there, and is null where it does not apply.
Json only_if(bool applies, Json value) { return applies ? std::move(value) : Json(); }
Json unless_empty(const std::string& text) { return only_if(!text.empty(), text); }
template <typename T>
Json or_null(const std::optional<T>& value) {
  return value ? Json(*value) : Json();
}

/// The word for an enumerator. `words` are in the enum's order.
Json word_for(auto value, std::initializer_list<const char*> words) {
  return std::span(words)[static_cast<std::size_t>(value)];
}

double in_seconds(std::chrono::microseconds time) {
  return std::chrono::duration<double>(time).count();
}

/// An array of the items, each as describe() has it.
template <typename Item>
Json describe_each(const std::vector<Item>& items);

/// For each axis, where the box starts and ends.
Json describe(const Box& box) {
  Json range = Json::array();
  for (std::size_t axis = 0; axis < box.axes(); ++axis)
    range.push_back(Json::array({box.offsets[axis], box.end(axis)}));
  return range;
}

Json describe(const Statistics& found) {
  const bool has_any = found.count > 0;
  const double variance =
      std::max(found.squares, 0.0) / static_cast<double>(has_any ? found.count : 1);
  return {{"min", only_if(has_any, found.least)},
          {"max", only_if(has_any, found.most)},
          {"mean", only_if(has_any, found.mean)},
          {"std", only_if(has_any, std::sqrt(variance))},
          {"nan", found.nans},
          {"inf", found.infinities}};
}

Json describe(const Inspection::Shard& shard) {
  return {{"range", describe(shard.box)},
          {"rank", only_if(shard.writer != kNone, shard.writer)},
          {"holders", only_if(shard.holders > 0, shard.holders)},
          {"file", shard.file}};
}

Json describe(const Inspection::Entry& entry) {
  const bool is_tensor = entry.dtype != nullptr;
  return {{"key", entry.name},
          {"path", entry.path},
          {"dtype", only_if(is_tensor, entry.dtype_name)},
          {"shape", only_if(is_tensor, entry.shape)},
          {"bytes", only_if(is_tensor, or_null(entry.bytes))},
          {"pieces", entry.pieces},
          {"tied_to", unless_empty(entry.tied_to)},
          {"value", or_null(entry.value)},
          {"first_elements", entry.first_elements},
          {"statistics", entry.statistics ? describe(*entry.statistics) : Json()},
          {"remark", unless_empty(entry.remark)},
          {"shards", describe_each(entry.shards)}};
}

Json describe(const Inspection::Writer& writer) {
  return {{"rank", only_if(writer.rank != kNone, writer.rank)},
          {"file", unless_empty(writer.file)},
          {"files", writer.files},
          {"bytes", writer.bytes}};
}

Json describe(const RunListing::Entry& entry) {
  const Step& step = entry.step;
  return {{"step", step.number},
          {"directory", entry.directory},
          {"state", step.state()},
          {"pinned", step.is_pinned},
          {"metric", or_null(step.metric)},
          {"saved_at", only_if(step.time > 0, in_seconds(std::chrono::microseconds(step.time)))},
          {"bytes", only_if(entry.bytes > 0, entry.bytes)},
          {"shared_bytes", entry.shared_bytes}};
}

Json describe(const Verification::Problem& problem) {
  return {{"kind", word_for(problem.kind, {"damaged", "missing", "gap", "overlap", "not_finite"})},
          {"key", or_null(problem.key)},
          {"range", problem.where ? describe(*problem.where) : Json()},
          {"file", unless_empty(problem.file)},
          {"what", problem.what}};
}

Json describe(const Comparison::Difference& difference) {
  const Discrepancy& found = difference.discrepancy;
  const bool has_elements = found.elements > 0;
  const bool has_numbers = has_elements && (found.largest > 0 || !found.where.empty());
  return {{"key", difference.name},
          {"kind", word_for(difference.kind, {"only_in_a", "only_in_b", "shape", "dtype",
                                              "elements", "value", "not_comparable"})},
          {"a", unless_empty(difference.a)},
          {"b", unless_empty(difference.b)},
          {"differing", only_if(has_elements, found.elements)},
          {"elements", only_if(has_elements, difference.elements)},
          {"largest", only_if(has_numbers, found.largest)},
          {"at", only_if(has_numbers, found.where)}};
}

Json describe(const Leftover& leftover) {
  return {{"path", leftover.path},
          {"bytes", leftover.bytes},
          {"what", leftover.what},
          {"spared", unless_empty(leftover.why_spared)}};
}

Json describe(const Repair::Action& action) {
  return {{"file", action.file}, {"from", unless_empty(action.source)}};
}

Json describe(const Repair::LostFile& lost) { return {{"file", lost.file}, {"holds", lost.keys}}; }

Json describe(const Finding& finding) {
  return {{"level", word_for(finding.level, {"fine", "warning", "problem"})},
          {"topic", finding.topic},
          {"text", finding.text},
          {"remedy", unless_empty(finding.remedy)}};
}

template <typename Item>
Json describe_each(const std::vector<Item>& items) {
  Json all = Json::array();
  for (const Item& item : items) all.push_back(describe(item));
  return all;
}

}  // namespace

std::string json_report(const Inspection& found) {
  return dump({{"ok", !found.is_damaged},
               {"format", traits_of(found.format).name},
               {"saved_at", found.id.empty() ? Json() : Json(in_seconds(time_of_save(found.id)))},
               {"ranks", only_if(traits_of(found.format).records_holders, found.world_size)},
               {"copies", found.copies},
               {"step", found.label ? Json(found.label->step) : Json()},
               {"metric", found.label ? or_null(found.label->metric) : Json()},
               {"absent_files", found.absent_files},
               {"entries", describe_each(found.entries)},
               {"writers", describe_each(found.writers)}});
}

std::string json_report(const RunListing& run) {
  return dump({{"steps", describe_each(run.entries)},
               {"latest", or_null(run.latest)},
               {"best", or_null(run.best)},
               {"stored_bytes", run.stored_bytes},
               {"local_tier_of", or_null(run.local_tier_of)},
               {"has_local_tier", run.has_local_tier}});
}

std::string json_report(const Verification& found) {
  return dump({{"ok", found.problems.empty()},
               {"format", found.format ? Json(traits_of(*found.format).name) : Json()},
               {"keys", found.keys},
               {"files", found.files},
               {"checked_bytes", found.checked_bytes},
               {"unchecked_bytes", found.unchecked_bytes},
               {"problems", describe_each(found.problems)},
               {"also_checked", found.also_checked},
               {"advice", found.advice},
               {"unverifiable", found.unverifiable}});
}

std::string json_report(const Comparison& found) {
  return dump({{"ok", found.differences.empty()},
               {"shared_keys", found.shared},
               {"largest", found.largest},
               {"largest_in", only_if(found.largest > 0, found.largest_in)},
               {"differences", describe_each(found.differences)},
               {"notes", found.notes}});
}

std::string json_report(const Conversion& done) {
  return dump({{"files", done.files},
               {"tensors", done.tensors},
               {"bytes", done.bytes},
               {"unchecked_because", unless_empty(done.unchecked_because)},
               {"warnings", done.warnings}});
}

std::string json_report(const std::vector<Leftover>& leftovers) {
  return dump({{"leftovers", describe_each(leftovers)}});
}

std::string json_report(const Repair& done) {
  return dump({{"ok", done.lost.empty()},
               {"written", describe_each(done.actions)},
               {"lost", describe_each(done.lost)}});
}

std::string json_report(const std::vector<Finding>& findings) {
  const bool is_fit = std::ranges::count(findings, Finding::Level::Problem, &Finding::level) == 0;
  return dump({{"ok", is_fit}, {"findings", describe_each(findings)}});
}

}  // namespace shardkeep
