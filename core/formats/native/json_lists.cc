// Encodes and expands run lists.
#include "formats/native/json_lists.h"

#include <limits>
#include <utility>

#include "base/error.h"

namespace shardkeep::json_lists {

Json encode_runs(const RunList& numbers) {
  Json runs = Json::array();
  for (const RunList::Run& run : numbers.runs()) {
    if (run.count >= 3) {
      runs.push_back({run.first, run.step, run.count});
      continue;
    }
    runs.push_back(run.first);
    if (run.count == 2) runs.push_back(run.last());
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

RunList Expander::run_list(const Json& json, std::int64_t low, std::int64_t end, const char* what) {
  spend(length_of_runs(json, what));
  RunList numbers;
  for (const Json& item : json) {
    const bool is_run = item.is_array();
    const std::int64_t first = number_in(is_run ? item.at(0) : item, low, end, what);
    const std::int64_t step = is_run ? number_in(item.at(1), low - end, end - low, what) : 0;
    const int count = is_run ? item[2].get<int>() : 1;
    // The last number must be in range too. A division checks that without overflow.
    const std::int64_t room = step > 0 ? end - 1 - first : low - first;
    require(step == 0 || count - 1 <= room / step, what);
    numbers.append_run(first, step, count);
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
