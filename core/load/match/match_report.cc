#include "load/match/match_report.h"

#include <algorithm>

#include "base/advice.h"
#include "base/error.h"
#include "load/match/selection.h"

namespace shardkeep {
namespace {

std::string quoted_list(std::vector<std::string> names) {
  for (std::string& name : names) name = in_quotes(name);
  return short_list(names);
}

std::vector<std::string> names_of(const Manifest& manifest, const std::vector<int>& nodes) {
  std::vector<std::string> names;
  names.reserve(nodes.size());
  for (const int node : nodes) {
    if (node < 0 || node >= std::ssize(manifest.nodes)) fail("a rank has read another manifest");
    names.push_back(dotted_name(manifest.nodes, node));
  }
  return names;
}

/// It never advises an option that would leave a tensor of the state as it is.
std::string suggest_way_out(const Manifest& manifest, const Mismatches& findings, bool lacks_keys) {
  if (!findings.has_match) {
    return "no key matches; the checkpoint's top-level keys are " + top_level_keys(manifest.nodes);
  }
  if (!lacks_keys) return advice(Advice::IgnoreUnexpected, "");
  if (!findings.misses_more_than_moments) {
    return "no weight is missing, only moments" + advice(Advice::StartMomentsFresh);
  }
  return "build the state as it was when it was saved" + advice(Advice::Rename);
}

[[noreturn]] void refuse(const std::vector<std::string>& errors) {
  std::string message = "the state does not match the checkpoint, and was left unchanged:";
  for (const std::string& error : errors) message += "\n  " + error;
  throw Error(message);
}

}  // namespace

MatchReport check_match(const Manifest& manifest, const Mismatches& findings,
                        const MatchOptions& options) {
  MatchReport match_report{
      {}, findings.missing, names_of(manifest, findings.passed_over), findings.skipped};
  const bool leaves_keys = !options.ignores_unexpected && !match_report.unexpected.empty();
  const std::string unloaded =
      "the checkpoint has keys that no rank asks for: " + quoted_list(match_report.unexpected);
  std::ranges::move(names_of(manifest, findings.not_chosen),
                    std::back_inserter(match_report.unexpected));

  std::vector<std::string> errors = findings.errors;
  if (errors.size() > limits::kItemsInMessage) {
    errors.resize(limits::kItemsInMessage);
    errors.push_back(concat("and ", findings.errors.size() - errors.size(), " more like these"));
  }
  // A partial load of nothing at all is a mistake, and would pass for a resumed run.
  const bool is_empty_handed = !findings.missing.empty() && !findings.has_match;
  const bool lacks_keys = options.ignores_missing
                              ? is_empty_handed && !options.policy.allows_empty_load
                              : !findings.missing.empty();
  if (lacks_keys || (leaves_keys && !options.policy.allows_unexpected_keys)) {
    if (lacks_keys) errors.push_back("the checkpoint lacks " + quoted_list(findings.missing));
    if (leaves_keys) errors.push_back(unloaded);
    errors.push_back(suggest_way_out(manifest, findings, lacks_keys));
  }
  if (!errors.empty()) refuse(errors);

  std::vector<std::string>& warnings = match_report.warnings;
  if (is_empty_handed) {
    warnings.push_back("loading nothing: " + suggest_way_out(manifest, findings, true));
  }
  if (leaves_keys) warnings.push_back(unloaded);
  if (!findings.cast.empty()) warnings.push_back("casting " + short_list(findings.cast));
  if (options.policy.refuses_doubtful_loads && !warnings.empty()) {
    warnings.push_back(advice(Advice::StrictRefuses, ""));
    refuse(warnings);
  }
  if (!findings.by_number.empty()) {
    warnings.push_back(concat(
        "ranks ask for keys that other ranks saved, as when pipeline stages have moved, but ",
        short_list(findings.by_number),
        " go back by rank number; give state that belongs to a stage a key of that stage's own"));
  }
  if (!findings.from_lowest_rank.empty()) {
    warnings.push_back(lowest_rank_warning(manifest, findings.from_lowest_rank));
  }
  return match_report;
}

}  // namespace shardkeep
