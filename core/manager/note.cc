#include "manager/note.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>

#include "base/error.h"
#include "formats/native/manifest_json.h"
#include "manifest/file_names.h"

namespace shardkeep {
namespace {

// In the order of Note::Kind. The last two are hidden, as they are gone a moment later.
constexpr std::array<std::string_view, 7> kNotePrefixes{
    "rollback.", "damaged.", "pinned.", "metric.", "deleted.", ".deleting.", ".saving."};
constexpr std::string_view kNothing = "none";

}  // namespace

std::string metric_text(const std::optional<double>& metric) {
  if (!metric) return std::string(kNothing);
  std::array<char, 32> digits{};
  std::string text(digits.data(), std::to_chars(digits.begin(), digits.end(), *metric).ptr);
  std::erase(text, '+');  // some servers take it for a space
  return text;
}

std::optional<double> parse_metric(std::string_view text) {
  double number = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), number);
  const bool is_whole = error == std::errc{} && end == text.end();
  return is_whole && std::isfinite(number) ? std::optional(number) : std::nullopt;
}

std::optional<std::int64_t> parse_step(std::string_view text) {
  constexpr std::size_t kMostDigits = 18;
  if (!is_number(text) || text.size() > kMostDigits || (text.size() > 1 && text.front() == '0')) {
    return std::nullopt;
  }
  std::int64_t number = 0;
  std::from_chars(text.begin(), text.end(), number);
  return number;
}

std::string_view take_field(std::string_view& text, char separator) {
  const std::string_view field = text.substr(0, text.find(separator));
  text.remove_prefix(std::min(text.size(), field.size() + 1));
  return field;
}

std::string Note::name() const {
  std::string text = concat(kNotePrefixes.at(static_cast<std::size_t>(kind)), step, ".", id, ".",
                            save_id.empty() ? kNothing : save_id);
  if (kind == Kind::Rollback) text += concat(".", highest_step);
  if (kind == Kind::Metric) text += concat(".", ranking_name(ranking), ".", metric_text(metric));
  return text;
}

std::optional<Note> Note::named(std::string_view name) {
  const auto* prefix =
      std::ranges::find_if(kNotePrefixes, [&](auto one) { return name.starts_with(one); });
  if (prefix == kNotePrefixes.end()) return std::nullopt;
  std::string_view rest = name.substr(prefix->size());
  Note note{.kind = static_cast<Kind>(prefix - kNotePrefixes.begin())};
  note.step = parse_step(take_field(rest, '.')).value_or(0);
  note.id = take_field(rest, '.');
  if (const std::string_view save = take_field(rest, '.'); is_save_id(save)) note.save_id = save;
  if (note.kind == Kind::Rollback) note.highest_step = parse_step(rest).value_or(0);
  if (note.kind == Kind::Metric) {
    note.ranking = std::max(ranking_named(take_field(rest, '.')), Ranking::Default);
    note.metric = parse_metric(rest);
  }
  // Whatever was not understood above is spelled otherwise here.
  return is_save_id(note.id) && note.name() == name ? std::optional(note) : std::nullopt;
}

void write_note(Store& root, const std::string& name) {
  try {
    root.create(name, {})->close();
  } catch (const Error& error) {
    if (error.code() != ErrorCode::AlreadyExists) throw;
    root.sync("");
  }
}

}  // namespace shardkeep
