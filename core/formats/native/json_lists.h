// The lists of numbers in a manifest: run lists, and the checks that a reader makes of them.
#pragma once

#include <cstdint>
#include <functional>
#include <nlohmann/json.hpp>

#include "base/budget.h"
#include "base/limits.h"
#include "geometry/box.h"

namespace shardkeep::json_lists {

using Json = nlohmann::json;

/// Equally spaced numbers, three or more, become [first, step, count].
Json encode_runs(const Dims& numbers);

/// The run list of one number of each item.
Json encode_column(const auto& items, auto number_of) {
  Dims numbers;
  numbers.reserve(items.size());
  for (const auto& item : items) numbers.push_back(std::invoke(number_of, item));
  return encode_runs(numbers);
}

// All that follows throws ErrorCode::Damaged, naming `what`.

void require(bool holds, const char* what);

/// A number in [low, end).
std::int64_t number_in(const Json& json, std::int64_t low, std::int64_t end, const char* what);
inline int int_in(const Json& json, int low, std::int64_t end, const char* what) {
  return static_cast<int>(number_in(json, low, end, what));
}

const Json& list_in(const Json& json, const char* name);

/// How many numbers a run list stands for.
std::int64_t length_of_runs(const Json& json, const char* what);

/// A short text can stand for many numbers. This keeps one manifest within a limit for them all.
class Expander {
 public:
  /// Numbers in [low, end).
  Dims runs(const Json& json, std::int64_t low, std::int64_t end, const char* what);
  std::vector<int> int_runs(const Json& json, std::int64_t end, const char* what);
  /// The field `name` of a table that has `count` rows.
  Dims column(const Json& table, const char* name, std::size_t count, std::int64_t low,
              std::int64_t end);
  /// For anything else that takes as much memory as so many numbers.
  void spend(std::int64_t numbers) { numbers_.spend(numbers); }

 private:
  Budget numbers_{limits::kManifestNumbers, "numbers in a manifest"};
};

}  // namespace shardkeep::json_lists
