// Counts the brackets and commas outside strings.
#include "formats/json_bounds.h"

#include "base/budget.h"
#include "base/limits.h"

namespace shardkeep {

std::string_view bounded_json(std::string_view text) {
  std::int64_t values = 1;
  std::int64_t depth = 0;
  const char* const end = text.data() + text.size();
  bool in_string = false;
  for (const char* at = text.data(); at != end; ++at) {
    if (*at == '"') {
      in_string = !in_string;
    } else if (in_string) {
      if (*at == '\\' && at + 1 != end) ++at;
    } else if (*at == ',') {
      ++values;
    } else if (*at == '[' || *at == '{') {
      ++values;
      require_within(++depth, limits::kJsonNesting, "levels of nesting in JSON");
    } else if (*at == ']' || *at == '}') {
      --depth;
    }
  }
  require_within(values, limits::kJsonValues, "values in JSON");
  return text;
}

}  // namespace shardkeep
