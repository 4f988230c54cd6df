// The lists of numbers in a manifest, and the checks that a reader makes of them. They are stored
// as "run lists": each item is a number, or [first, step, count] for equally spaced numbers.
#pragma once

#include <cstdint>
#include <functional>
#include <nlohmann/json.hpp>

#include "base/budget.h"
#include "base/limits.h"
#include "base/run_list.h"
#include "geometry/box.h"

namespace shardkeep::json_lists {

using Json = nlohmann::json;

/// The run list of these numbers. Three or more that are equally spaced become one item.
Json encode_runs(const RunList& numbers);

/// One column of a table: the run list of `number_of` each item.
Json encode_column(const auto& items, auto number_of) {
  RunList numbers;
  for (const auto& item : items) numbers.push_back(std::invoke(number_of, item));
  return encode_runs(numbers);
}

// All that follows throws ErrorCode::Damaged for invalid JSON. `what` names the field at fault.

void require(bool holds, const char* what);

/// The value of `json`, which must be an integer in [low, end).
std::int64_t number_in(const Json& json, std::int64_t low, std::int64_t end, const char* what);
inline int int_in(const Json& json, int low, std::int64_t end, const char* what) {
  return static_cast<int>(number_in(json, low, end, what));
}

/// The field `name`, which must be a list.
const Json& list_in(const Json& json, const char* name);

/// How many numbers a run list stands for.
std::int64_t length_of_runs(const Json& json, const char* what);

/// Expands the run lists of one manifest. A short text can stand for many numbers, so their sum has
/// a limit, past which this throws ErrorCode::Unsupported.
class Expander {
 public:
  /// The numbers of a run list, which must lie in [low, end).
  RunList run_list(const Json& json, std::int64_t low, std::int64_t end, const char* what);
  /// The same, expanded.
  Dims runs(const Json& json, std::int64_t low, std::int64_t end, const char* what) {
    return run_list(json, low, end, what).expand();
  }
  /// The same for ints from 0.
  std::vector<int> int_runs(const Json& json, std::int64_t end, const char* what);
  /// The same for the column `name` of a table that has `count` rows.
  Dims column(const Json& table, const char* name, std::size_t count, std::int64_t low,
              std::int64_t end);
  /// Counts anything else against the limit, as so many numbers.
  void spend(std::int64_t numbers) { numbers_.spend(numbers); }

 private:
  Budget numbers_{limits::kManifestNumbers, "numbers in a manifest"};
};

}  // namespace shardkeep::json_lists
