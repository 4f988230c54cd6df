// Finds steps by their names, and by the file that names the latest.
#include "formats/foreign_run.h"

#include <algorithm>
#include <charconv>

#include "base/contains.h"

namespace shardkeep {

ForeignRun find_foreign_run(Store& root, const std::vector<std::string>& names, StepSearch search) {
  for (const FormatRow* row : format_table()) {
    if (row->find_steps == nullptr) continue;
    ForeignRun run = row->find_steps(root, names, search);
    std::ranges::sort(run.steps);
    if (!run.steps.empty() || !run.why_none.empty()) return run;
  }
  return {};
}

std::optional<std::int64_t> number_between(std::string_view name, std::string_view prefix,
                                           std::string_view suffix) {
  constexpr std::size_t kMostDigits = 18;  // these always fit in 64 bits
  if (!name.starts_with(prefix)) return std::nullopt;
  name.remove_prefix(prefix.size());
  if (!name.ends_with(suffix)) return std::nullopt;
  name.remove_suffix(suffix.size());
  if (!is_number(name) || name.size() > kMostDigits) return std::nullopt;
  std::int64_t number = 0;
  std::from_chars(name.begin(), name.end(), number);
  return number;
}

std::string read_pointer(Store& root, const std::vector<std::string>& names,
                         const std::string& name) {
  constexpr std::string_view kSpace = " \t\r\n";
  if (!contains(names, name) || !names_in(root, name).empty()) return "";
  std::string text = read_file(root, name, limits::kFileNameBytes).value_or("");
  text.erase(text.find_last_not_of(kSpace) + 1);
  return text.erase(0, text.find_first_not_of(kSpace));
}

ForeignRun numbered_steps(const std::vector<std::string>& names, std::string_view prefix,
                          std::optional<std::int64_t> latest, const std::string& pointer) {
  ForeignRun run;
  bool has_any = false;
  bool has_latest = !latest;
  for (const std::string& name : names) {
    const auto number = number_between(name, prefix);
    if (!number) continue;
    has_any = true;
    has_latest |= number == latest;
    if (*number <= latest.value_or(*number)) run.steps.push_back({*number, name});
  }
  if (has_latest || !has_any) return run;
  return {.why_none = concat("its file ", pointer, " names step ", latest.value_or(0),
                             ", which is not there; pass the directory of another step"),
          .code = ErrorCode::FileLost};
}

std::vector<std::string> names_in(Store& store, const std::string& directory) {
  try {
    std::vector<std::string> names = store.list(directory).value_or(std::vector<std::string>{});
    std::ranges::sort(names);
    return names;
  } catch (const Error& error) {
    if (error.code() != ErrorCode::NotADirectory) throw;
    return {};
  }
}

}  // namespace shardkeep
