// Sorts the mismatches of a load into errors, warnings, and what its options excuse.
#include "load/match/match_report.h"

#include <algorithm>
#include <iterator>
#include <unordered_set>

#include "base/advice.h"
#include "base/error.h"
#include "base/limits.h"
#include "load/match/selection.h"

namespace shardkeep {
namespace {

template <typename T>
std::vector<T> union_of(const std::vector<Mismatches>& all, std::vector<T> Mismatches::* list) {
  std::vector<T> joined;
  std::unordered_set<T> seen;
  for (const Mismatches& one : all) {
    std::ranges::copy_if(one.*list, std::back_inserter(joined),
                         [&](const T& item) { return seen.insert(item).second; });
  }
  return joined;
}

std::string quoted_list(std::vector<std::string> names) {
  for (std::string& name : names) name = in_quotes(name);
  return short_list(names);
}

/// The dotted names of saved nodes whose numbers have come from other ranks.
std::vector<std::string> names_of(const Manifest& manifest, const std::vector<int>& nodes) {
  std::vector<std::string> names;
  names.reserve(nodes.size());
  for (const int node : nodes) {
    if (node < 0 || node >= std::ssize(manifest.nodes)) {
      fail(ErrorCode::Mismatch, "a rank has read another manifest");
    }
    names.push_back(dotted_name(manifest.nodes, node));
  }
  return names;
}

/// The advice for a checkpoint that lacks keys. No option is advised that would leave a weight
/// unloaded.
std::string advice_for_missing(const Mismatches& mismatches) {
  return mismatches.misses_more_than_moments
             ? "build the state as it was when it was saved" + advice(Advice::Rename)
             : "no weight is missing, only moments" + advice(Advice::StartMomentsFresh);
}

std::string no_key_matches(const Manifest& manifest) {
  return "no key matches; the checkpoint's top-level keys are " + top_level_keys(manifest.nodes);
}

/// The lines of a message, and the first dotted name that they are about.
struct Complaints {
  std::vector<std::string> lines = {};
  std::string first_key = {};

  void add(const std::string& key, std::string line) {
    if (lines.empty()) first_key = key;
    lines.push_back(std::move(line));
  }

  [[noreturn]] void refuse() const {
    std::string message = "the state does not match the checkpoint, and was left unchanged:";
    for (const std::string& line : lines) message += "\n  " + line;
    fail({.code = ErrorCode::Mismatch, .key = first_key}, message);
  }
};

}  // namespace

Mismatches join_mismatches(const std::vector<Mismatches>& all) {
  Mismatches joined;
  for (const auto list :
       {&Mismatches::errors, &Mismatches::missing, &Mismatches::cast, &Mismatches::from_lowest_rank,
        &Mismatches::by_number, &Mismatches::skipped, &Mismatches::used_exclusions}) {
    joined.*list = union_of(all, list);
  }
  joined.passed_over = union_of(all, &Mismatches::passed_over);
  joined.not_chosen = union_of(all, &Mismatches::not_chosen);
  for (const Mismatches& one : all) {
    if (joined.first_error_key.empty()) joined.first_error_key = one.first_error_key;
    if (joined.first_cast_key.empty()) joined.first_cast_key = one.first_cast_key;
    joined.has_match |= one.has_match;
    joined.misses_more_than_moments |= one.misses_more_than_moments;
  }
  return joined;
}

MatchReport check_match(const Manifest& manifest, const Mismatches& mismatches,
                        const MatchOptions& options) {
  const std::vector<std::string>& missing = mismatches.missing;
  std::vector<std::string> unexpected = names_of(manifest, mismatches.passed_over);
  const bool leaves_keys = !options.ignores_unexpected && !unexpected.empty();
  const std::string left_keys =
      "the checkpoint has keys that no rank asks for: " + quoted_list(unexpected);
  // A partial load of nothing at all is a mistake, and would pass for a resumed run.
  const bool loads_nothing = !missing.empty() && !mismatches.has_match;
  const bool lacks_keys = options.ignores_missing
                              ? loads_nothing && !options.policy.allows_empty_load
                              : !missing.empty();

  Complaints errors{.lines = mismatches.errors, .first_key = mismatches.first_error_key};
  if (errors.lines.size() > limits::kItemsInMessage) {
    const std::size_t more = errors.lines.size() - limits::kItemsInMessage;
    errors.lines.resize(limits::kItemsInMessage);
    errors.lines.push_back(concat("and ", more, " more like these"));
  }
  if (lacks_keys || (leaves_keys && !options.policy.allows_unexpected_keys)) {
    if (lacks_keys) errors.add(missing.front(), "the checkpoint lacks " + quoted_list(missing));
    if (leaves_keys) errors.add(unexpected.front(), left_keys);
    const std::string way_out =
        lacks_keys ? advice_for_missing(mismatches) : advice(Advice::IgnoreUnexpected, "");
    errors.lines.push_back(mismatches.has_match ? way_out : no_key_matches(manifest));
  }
  if (!errors.lines.empty()) errors.refuse();

  // Only DCP's policy lets a load get this far with any of these.
  Complaints doubts;
  if (loads_nothing) doubts.add(missing.front(), "loading nothing: " + no_key_matches(manifest));
  if (leaves_keys) doubts.add(unexpected.front(), left_keys);
  if (!mismatches.cast.empty()) {
    doubts.add(mismatches.first_cast_key, "casting " + short_list(mismatches.cast));
  }
  if (options.policy.refuses_doubtful_loads && !doubts.lines.empty()) {
    doubts.lines.push_back(advice(Advice::StrictRefuses, ""));
    doubts.refuse();
  }

  std::vector<std::string> warnings = std::move(doubts.lines);
  if (!mismatches.by_number.empty()) {
    warnings.push_back(concat(
        "ranks ask for keys that other ranks saved, as when pipeline stages have moved, but ",
        short_list(mismatches.by_number),
        " go back by rank number; give state that belongs to a stage a key of that stage's own"));
  }
  if (!mismatches.from_lowest_rank.empty()) {
    warnings.push_back(lowest_rank_warning(manifest, mismatches.from_lowest_rank));
  }
  std::ranges::move(names_of(manifest, mismatches.not_chosen), std::back_inserter(unexpected));
  return {.warnings = std::move(warnings),
          .missing = missing,
          .unexpected = std::move(unexpected),
          .skipped = mismatches.skipped};
}

}  // namespace shardkeep
