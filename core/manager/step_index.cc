// After a first line with the version and the checksum of the rest, each step has a line:
//
//   number kind time id manifest-id ranking abandons metric
#include "manager/step_index.h"

#include "base/crc32.h"
#include "manager/note.h"
#include "manifest/file_names.h"

namespace shardkeep {
namespace {

constexpr std::string_view kIndexPrefix = ".steps.";

std::string index_heading(std::string_view lines) {
  return "shardkeep steps 1 " + to_hex(crc32(bytes_of(lines)), 8);
}

std::optional<Step> decode_index_line(std::string_view line) {
  const auto next = [&] { return take_field(line, ' '); };
  const auto next_id = [&] {
    const std::string_view id = next();
    return is_save_id(id) ? std::string(id) : "";
  };
  const auto number = parse_step(next());
  const Step::Kind kind = next() == "managed" ? Step::Kind::Managed : Step::Kind::Unmanaged;
  const auto time = parse_step(next());
  Step::Record record{.id = next_id(), .manifest_id = next_id()};
  record.highest_id = record.manifest_id;
  const auto ranking = parse_step(next());
  if (!number || !time || !ranking || *ranking > static_cast<int>(Ranking::Highest)) {
    return std::nullopt;
  }
  record.ranking = static_cast<Ranking>(*ranking);
  record.abandons_higher_steps = next() == "1";
  return Step{.number = *number,
              .kind = kind,
              .time = *time,
              .metric = parse_metric(next()),
              .record = std::move(record)};
}

}  // namespace

std::string step_index_name(const std::string& id) { return std::string(kIndexPrefix) + id; }

std::optional<std::string> step_index_id(std::string_view name) {
  if (!name.starts_with(kIndexPrefix)) return std::nullopt;
  name.remove_prefix(kIndexPrefix.size());
  return is_save_id(name) ? std::optional(std::string(name)) : std::nullopt;
}

bool is_final(const Step& step) {
  return (step.kind == Step::Kind::Managed || step.kind == Step::Kind::Unmanaged) &&
         step.record.has_dcp_index && !step.record.has_leftovers &&
         step.record.highest_id == step.record.manifest_id;
}

std::string encode_step_index(const std::vector<Step>& steps) {
  std::string lines;
  const auto add = [&](const std::string& field) { (lines += field.empty() ? "-" : field) += ' '; };
  for (const Step& step : steps) {
    if (!is_final(step)) continue;
    add(std::to_string(step.number));
    add(step.kind == Step::Kind::Managed ? "managed" : "unmanaged");
    add(std::to_string(step.time));
    add(step.record.id);
    add(step.record.manifest_id);
    add(std::to_string(static_cast<int>(step.record.ranking)));
    add(step.record.abandons_higher_steps ? "1" : "0");
    (lines += metric_text(step.metric)) += '\n';
  }
  return index_heading(lines) + "\n" + lines;
}

bool has_indexed_step(std::string_view text, std::int64_t step) {
  return text.find("\n" + std::to_string(step) + " ") != std::string_view::npos;
}

std::optional<std::vector<Step>> decode_step_index(std::string_view text) {
  const std::string_view heading = take_field(text, '\n');
  if (heading != index_heading(text)) return std::nullopt;
  std::vector<Step> steps;
  while (!text.empty()) {
    auto step = decode_index_line(take_field(text, '\n'));
    if (!step) return std::nullopt;
    steps.push_back(std::move(*step));
  }
  return steps;
}

}  // namespace shardkeep
