// Encodes and expands run lists.
#include "formats/native/json_lists.h"

#include <limits>
#include <utility>

#include "base/error.h"

namespace shardkeep::json_lists {

Json encode_runs(const Dims& numbers) {
  Json runs = Json::array();
  for (std::size_t first = 0; first < numbers.size();) {
    const auto step_after = [&](std::size_t i) { return numbers[i + 1] - numbers[i]; };
    std::size_t last = first;
    while (last + 1 < numbers.size() && step_after(last) == step_after(first)) ++last;
    if (last - first < 2) {
      runs.push_back(numbers[first++]);
    } else {
      runs.push_back({numbers[first], step_after(first), last - first + 1});
      first = last + 1;
    }
  }
  return runs;
}

void require(bool holds, const char* what) {
  if (!holds) fail_damaged("the manifest has an invalid ", what);
}

std::int64_t number_in(const Json& json, std::int64_t low, std::int64_t end, const char* what) {
  require(json.is_number_integer(), what);
  const auto number = json.get<std::int64_t>();
  require(low <= number && number < end, what);
  return number;
}

const Json& list_in(const Json& json, const char* name) {
  const Json& list = json.at(name);
  require(list.is_array(), name);
  return list;
}

std::int64_t length_of_runs(const Json& json, const char* what) {
  require(json.is_array(), what);
  std::int64_t length = 0;
  for (const Json& item : json) {
    length += item.is_array() ? int_in(item.at(2), 1, std::numeric_limits<int>::max(), what) : 1;
  }
  return length;
}

Dims Expander::runs(const Json& json, std::int64_t low, std::int64_t end, const char* what) {
  const std::int64_t length = length_of_runs(json, what);
  spend(length);
  Dims numbers;
  numbers.reserve(length);
  for (const Json& item : json) {
    const bool is_run = item.is_array();
    std::int64_t number = number_in(is_run ? item.at(0) : item, low, end, what);
    const std::int64_t step = is_run ? number_in(item.at(1), low - end, end - low, what) : 0;
    const int count = is_run ? item[2].get<int>() : 1;
    for (int i = 0; i < count; ++i, number += step) {
      require(low <= number && number < end, what);
      numbers.push_back(number);
    }
  }
  return numbers;
}

std::vector<int> Expander::int_runs(const Json& json, std::int64_t end, const char* what) {
  const Dims numbers = runs(json, 0, end, what);
  return {numbers.begin(), numbers.end()};
}

Dims Expander::column(const Json& table, const char* name, std::size_t count, std::int64_t low,
                      std::int64_t end) {
  require(std::cmp_equal(length_of_runs(table.at(name), name), count), name);
  return runs(table[name], low, end, name);
}

}  // namespace shardkeep::json_lists
