// Builds and parses save ids and file names.
#include "manifest/file_names.h"

#include <algorithm>
#include <charconv>

#include "base/bytes.h"
#include "base/error.h"

namespace shardkeep {
namespace {

constexpr std::size_t kTimeDigits = 18;
constexpr int kRandomDigits = 12;

bool consists_of(std::string_view text, std::string_view characters) {
  return !text.empty() && text.find_first_not_of(characters) == std::string_view::npos;
}

/// The part of `name` between a prefix and a suffix. Empty if it lacks either.
std::string_view between(std::string_view name, std::string_view prefix, std::string_view suffix) {
  if (!name.starts_with(prefix)) return {};
  name.remove_prefix(prefix.size());
  return name.ends_with(suffix) ? name.substr(0, name.size() - suffix.size()) : std::string_view{};
}

bool is_stock_data(std::string_view name) {
  const std::string_view numbers = between(name, "__", ".distcp");
  const std::size_t gap = numbers.find('_');
  return gap != std::string_view::npos && is_number(numbers.substr(0, gap)) &&
         is_number(numbers.substr(gap + 1));
}

/// As between(), for a number that fits an int and has no leading zero.
std::optional<int> number_between(std::string_view name, const char* prefix, const char* suffix) {
  const std::string_view digits = between(name, prefix, suffix);
  unsigned number = 0;
  if (digits.empty() || digits.size() > 9 || (digits.size() > 1 && digits.front() == '0') ||
      std::from_chars(digits.begin(), digits.end(), number).ptr != digits.end()) {
    return std::nullopt;
  }
  return static_cast<int>(number);
}

}  // namespace

bool is_number(std::string_view text) { return consists_of(text, "0123456789"); }

std::string make_save_id(const std::string& highest, std::chrono::microseconds unix_time,
                         std::uint64_t random) {
  const std::int64_t floor = highest.empty() ? 0 : time_of_save(highest).count() + 1;
  const std::string time = std::to_string(std::max<std::int64_t>(floor, unix_time.count()));
  if (time.size() > kTimeDigits)
    fail(ErrorCode::Unsupported, "no save id is left above ", highest, "; use another path");
  return std::string(kTimeDigits - time.size(), '0') + time + "-" + to_hex(random, kRandomDigits);
}

std::string redraw_save_id(const std::string& id, std::uint64_t random) {
  return id.substr(0, kTimeDigits + 1) + to_hex(random, kRandomDigits);
}

std::chrono::microseconds time_of_save(const std::string& id) {
  return std::chrono::microseconds(std::stoll(id.substr(0, kTimeDigits)));
}

std::string tag_of_save(const std::string& id) { return id.substr(kTimeDigits + 1); }

bool is_save_id(std::string_view text) {
  return text.size() == kTimeDigits + 1 + kRandomDigits && is_number(text.substr(0, kTimeDigits)) &&
         text[kTimeDigits] == '-' && consists_of(text.substr(kTimeDigits + 1), "0123456789abcdef");
}

std::string manifest_name(const std::string& id) { return "manifest." + id + ".json"; }
std::string data_directory(const std::string& id) { return "data." + id; }
std::string scratch_name(const std::string& id) { return ".metadata." + id + ".tmp"; }
std::string cleanup_marker_name(const std::string& id) { return "replacing." + id; }

std::string data_file_name(const std::string& id, int file) {
  return data_directory(id) + "/" + std::to_string(file) + ".distcp";
}

std::optional<int> data_file_number(std::string_view name) {
  return number_between(name, "", ".distcp");
}

std::optional<int> dcp_index_rank(std::string_view name) {
  return number_between(name, "__", ".metadata");
}

bool is_dcp_index_name(std::string_view name) {
  return name == kDcpIndexName || dcp_index_rank(name);
}

Listing Listing::of(const std::optional<std::vector<std::string>>& names) {
  Listing listing;
  if (!names) return listing;
  listing.exists = true;
  for (const std::string& name : *names) {
    const auto take_id = [&](const char* prefix, const char* suffix, auto& ids) {
      const std::string_view id = between(name, prefix, suffix);
      if (is_save_id(id)) ids.emplace_back(id);
      return is_save_id(id);
    };
    if (take_id("manifest.", ".json", listing.manifest_ids) ||
        take_id("data.", "", listing.data_ids) ||
        take_id(".metadata.", ".tmp", listing.scratch_ids) ||
        take_id("replacing.", "", listing.cleanup_marker_ids)) {
      continue;
    }
    if (is_dcp_index_name(name)) {
      listing.dcp_indexes.push_back(name);
    } else {
      (is_stock_data(name) ? listing.stock_data : listing.others).push_back(name);
    }
  }
  for (auto* ids : {&listing.manifest_ids, &listing.data_ids, &listing.scratch_ids,
                    &listing.cleanup_marker_ids}) {
    std::ranges::sort(*ids, std::greater{});
  }
  std::ranges::sort(listing.others);
  return listing;
}

bool Listing::has_cleanup_marker(const std::string& id) const {
  return std::ranges::find(cleanup_marker_ids, id) != cleanup_marker_ids.end();
}

std::string Listing::highest_id() const {
  std::string highest;
  for (const auto* ids : {&manifest_ids, &data_ids, &scratch_ids, &cleanup_marker_ids}) {
    if (!ids->empty()) highest = std::max(highest, ids->front());
  }
  return highest;
}

}  // namespace shardkeep
