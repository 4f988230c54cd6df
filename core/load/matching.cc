#include "load/matching.h"

#include <algorithm>
#include <map>
#include <set>
#include <unordered_set>

#include "load/match/pattern.h"
#include "load/match/selection.h"

namespace shardkeep {
namespace {

/// Joins one list of every rank's findings, keeping the order and each item once.
template <typename T>
void join_lists(const std::vector<Mismatches>& all, std::vector<T> Mismatches::* list,
                Mismatches& joined) {
  std::unordered_set<T> seen;
  for (const Mismatches& findings : all) {
    for (const T& item : findings.*list) {
      if (seen.insert(item).second) (joined.*list).push_back(item);
    }
  }
}

Mismatches join_findings(const DedupGather& pool) {
  std::vector<Mismatches> all;
  all.reserve(pool.parts.size());
  for (const std::string& part : pool.parts) all.push_back(wire::decode<Mismatches>(part));
  Mismatches joined;
  for (const auto list :
       {&Mismatches::errors, &Mismatches::missing, &Mismatches::cast, &Mismatches::from_lowest_rank,
        &Mismatches::by_number, &Mismatches::skipped, &Mismatches::used_exclusions}) {
    join_lists(all, list, joined);
  }
  join_lists(all, &Mismatches::passed_over, joined);
  join_lists(all, &Mismatches::not_chosen, joined);
  joined.has_match = std::ranges::any_of(all, &Mismatches::has_match);
  joined.misses_more_than_moments = std::ranges::any_of(all, &Mismatches::misses_more_than_moments);
  return joined;
}

LayoutChanges join_changes(const std::vector<LayoutChanges>& all) {
  std::set<int> resharded;
  for (const LayoutChanges& one : all) resharded.insert(one.resharded.begin(), one.resharded.end());
  return {std::ranges::any_of(all, &LayoutChanges::has_moved_keys),
          std::ranges::any_of(all, &LayoutChanges::has_moved_tensors),
          std::ranges::any_of(all, &LayoutChanges::has_handed_keys),
          {resharded.begin(), resharded.end()}};
}

/// Collective. For each saved node, whether any rank has claimed it.
std::vector<bool> share_claims(Session& session, const std::vector<bool>& own) {
  const std::string any = session.gather_deduplicated(
      {std::string(own.begin(), own.end())}, [&](const DedupGather& pool) {
        std::string joined(own.size(), 0);
        for (const std::string& part : pool.parts) {
          for (std::size_t i = 0; i < std::min(part.size(), joined.size()); ++i) {
            joined[i] = std::max(joined[i], part[i]);
          }
        }
        return joined;
      });
  if (any.size() != own.size()) fail("a rank has read another manifest");
  return {any.begin(), any.end()};
}

/// Collective. Matches again if that shows the layout to have changed.
Match match_on_this_layout(Session& session, const Manifest& manifest, const State& target,
                           const MatchOptions& options) {
  Loader loader{session.rank(), session.size()};
  Match match = match_state(manifest, target, loader, options);
  loader.changes = session.gather(match.changes, join_changes);
  const bool needs_claims =
      session.size() > 1 && (loader.changes.has_moved_keys || loader.changes.has_handed_keys);
  if (needs_claims) loader.claimed = share_claims(session, match.claimed);
  if (!needs_claims && loader.changes.resharded.empty()) return match;
  return match_state(manifest, target, loader, options);
}

/// A key of the state that is left out on request is not missed.
void excuse_excluded(const std::vector<std::string>& patterns, Mismatches& findings) {
  const std::vector<std::string> missing = findings.missing;
  for (const std::string& text : patterns) {
    const std::optional<Pattern> pattern = Pattern::fitting(text, missing);
    if (!pattern) continue;
    findings.used_exclusions.push_back(text);
    std::erase_if(findings.missing, [&](const std::string& name) { return pattern->fits(name); });
  }
}

void require_exclusions_used(const Exclusions& exclusions, const Mismatches& findings) {
  if (exclusions.patterns.empty()) return;
  const std::vector<std::string> saved = entry_names(*exclusions.saved);
  for (const std::string& text : exclusions.patterns) {
    if (std::ranges::count(findings.used_exclusions, text) > 0 || Pattern::fitting(text, saved))
      continue;
    fail("cannot exclude ", in_quotes(text),
         ", which the checkpoint lacks; its top-level keys are ",
         top_level_keys(*exclusions.saved));
  }
}

/// From the array of each version to the node that has the versions.
std::map<int, int> index_versions(const Manifest& manifest) {
  std::map<int, int> differing;
  for (const Node& node : manifest.nodes) {
    if (is_leaf(node.kind) && node.parent != kNone &&
        manifest.nodes[node.parent].kind == NodeKind::Differs) {
      differing.emplace(node.array, node.parent);
    }
  }
  return differing;
}

/// Whether a version has the kind and the shape of the array that a planner has planned for.
bool can_stand_in(const Manifest& manifest, const Node& version, int array) {
  const bool is_value = manifest.arrays[array].is_value;
  return is_leaf(version.kind) && manifest.arrays[version.array].is_value == is_value &&
         (is_value || manifest.layout_of(version.array).shape == manifest.layout_of(array).shape);
}

}  // namespace

std::vector<ResultNode> agree_on_match(Session& session, const Manifest& manifest,
                                       const State& target, const MatchOptions& options,
                                       const Exclusions& exclusions, MatchReport& match_report) {
  Match match = match_on_this_layout(session, manifest, target, options);
  excuse_excluded(exclusions.patterns, match.findings);
  Mismatches joined;
  const auto gather = [&](const DedupGather& pool) {
    joined = join_findings(pool);
    require_exclusions_used(exclusions, joined);
    std::vector<int> nodes = joined.passed_over;
    nodes.insert(nodes.end(), joined.not_chosen.begin(), joined.not_chosen.end());
    return std::pair(nodes, nodes.empty() ? check_match(manifest, joined, options) : MatchReport{});
  };
  // What one rank passes over, another may ask for.
  std::vector<int> doubtful;
  std::tie(doubtful, match_report) =
      session.gather_deduplicated({wire::encode(match.findings)}, gather);
  if (doubtful.empty()) return std::move(match.result);
  std::vector<int> asked;
  std::ranges::copy_if(doubtful, std::back_inserter(asked),
                       [&](int node) { return match.asked.at(node); });
  match_report = session.gather(asked, [&](const auto& all) {
    std::unordered_set<int> by_any;
    for (const std::vector<int>& nodes : all) by_any.insert(nodes.begin(), nodes.end());
    for (auto* nodes : {&joined.passed_over, &joined.not_chosen}) {
      std::erase_if(*nodes, [&](int node) { return by_any.contains(node); });
    }
    return check_match(manifest, joined, options);
  });
  return std::move(match.result);
}

std::vector<int> agree_on_versions(Session& session, const Manifest& manifest,
                                   const std::vector<std::pair<int, std::vector<Box>>>& wanted,
                                   const FromRank& from_rank) {
  std::map<int, int> differing = index_versions(manifest);
  std::vector<int> arrays(wanted.size());
  std::ranges::transform(wanted, arrays.begin(), [](const auto& one) { return one.first; });
  if (differing.empty()) return arrays;

  const TreeIndex tree(manifest.nodes);
  const auto has_own = [&](int node) {
    return session.size() == manifest.world_size &&
           Versions(manifest, tree, node).saved_by(session.rank()) != kNone;
  };
  LayoutChanges changes;
  for (const auto& [array, boxes] : wanted) {
    if (!differing.contains(array) || manifest.arrays[array].is_value) continue;
    if (has_own(differing[array]) && !are_boxes_held(manifest, array, session.rank(), boxes)) {
      changes.resharded.push_back(differing[array]);
    }
  }
  changes = session.gather(changes, join_changes);
  std::vector<std::string> from_lowest;
  for (int& array : arrays) {
    if (!differing.contains(array)) continue;
    const int node = differing[array];
    if (has_own(node) && !std::ranges::binary_search(changes.resharded, node)) continue;
    const Versions versions(manifest, tree, node);
    const int chosen = versions.substitute(from_rank);
    if (chosen == kNone) fail(versions.explain_choice(from_rank));
    if (can_stand_in(manifest, manifest.nodes[chosen], array)) array = manifest.nodes[chosen].array;
    if (!from_rank) from_lowest.push_back(in_quotes(dotted_name(manifest.nodes, node)));
  }
  if (!from_lowest.empty()) session.warn({lowest_rank_warning(manifest, from_lowest)});
  return arrays;
}

}  // namespace shardkeep
