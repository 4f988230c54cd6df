// Each rank matches by itself, with load/match/. This file joins what the ranks have found.
#include "load/matching.h"

#include <algorithm>
#include <map>
#include <set>
#include <unordered_set>

#include "load/match/pattern.h"
#include "load/match/selection.h"

namespace shardkeep {
namespace {

/// The union of the Mismatches that the ranks have sent.
Mismatches join_gathered(const DedupGather& gathered) {
  std::vector<Mismatches> all;
  all.reserve(gathered.parts.size());
  for (const std::string& part : gathered.parts) all.push_back(wire::decode<Mismatches>(part));
  return join_mismatches(all);
}

/// The union of the LayoutChanges of all ranks.
LayoutChanges join_changes(const std::vector<LayoutChanges>& all) {
  std::set<int> resharded;
  for (const LayoutChanges& one : all) resharded.insert(one.resharded.begin(), one.resharded.end());
  return {.has_moved_keys = std::ranges::any_of(all, &LayoutChanges::has_moved_keys),
          .has_moved_tensors = std::ranges::any_of(all, &LayoutChanges::has_moved_tensors),
          .has_handed_keys = std::ranges::any_of(all, &LayoutChanges::has_handed_keys),
          .resharded = {resharded.begin(), resharded.end()}};
}

/// Collective. For each saved node, whether the state of any rank has that key itself.
std::vector<bool> share_claims(Session& session, const std::vector<bool>& claimed) {
  const std::string any = session.gather_deduplicated(
      {std::string(claimed.begin(), claimed.end())}, [&](const DedupGather& gathered) {
        std::string joined(claimed.size(), 0);
        for (const std::string& part : gathered.parts) {
          for (std::size_t i = 0; i < std::min(part.size(), joined.size()); ++i) {
            joined[i] = std::max(joined[i], part[i]);
          }
        }
        return joined;
      });
  if (any.size() != claimed.size()) {
    fail(ErrorCode::Mismatch, "a rank has read another manifest");
  }
  return {any.begin(), any.end()};
}

/// Collective. Matches once as if the layout were the one that saved. If any rank finds that it is
/// not, all match again, knowing what has changed.
Match match_on_this_layout(Session& session, const Manifest& manifest, const State& target,
                           const MatchOptions& options) {
  Loader loader{.rank = session.rank(), .world_size = session.size()};
  Match match = match_state(manifest, target, loader, options);
  loader.changes = session.gather(match.changes, join_changes);
  const bool needs_claims =
      session.size() > 1 && (loader.changes.has_moved_keys || loader.changes.has_handed_keys);
  if (needs_claims) loader.claimed = share_claims(session, match.claimed);
  if (!needs_claims && loader.changes.resharded.empty()) return match;
  return match_state(manifest, target, loader, options);
}

/// Removes the keys that the caller has excluded from those that the checkpoint is said to lack.
void excuse_excluded(const std::vector<std::string>& patterns, Mismatches& mismatches) {
  const std::vector<std::string> missing = mismatches.missing;
  for (const std::string& text : patterns) {
    const std::optional<Pattern> pattern = Pattern::fitting(text, missing);
    if (!pattern) continue;
    mismatches.used_exclusions.push_back(text);
    std::erase_if(mismatches.missing, [&](const std::string& name) { return pattern->fits(name); });
  }
}

/// Throws for a pattern that fits no key of the checkpoint and none of any rank's state.
void require_exclusions_used(const Exclusions& exclusions, const Mismatches& mismatches) {
  if (exclusions.patterns.empty()) return;
  const std::vector<std::string> saved = entry_names(*exclusions.saved);
  for (const std::string& text : exclusions.patterns) {
    if (std::ranges::count(mismatches.used_exclusions, text) > 0 || Pattern::fitting(text, saved)) {
      continue;
    }
    fail({.code = ErrorCode::Mismatch, .key = text}, "cannot exclude ", in_quotes(text),
         ", which the checkpoint lacks; its top-level keys are ",
         top_level_keys(*exclusions.saved));
  }
}

/// For replicas that differed: maps the array of each version to the node that has the versions.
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
                                       const Exclusions& exclusions, MatchReport& report) {
  Match match = match_on_this_layout(session, manifest, target, options);
  excuse_excluded(exclusions.patterns, match.mismatches);
  Mismatches joined;
  const auto decide = [&](const DedupGather& gathered) {
    joined = join_gathered(gathered);
    require_exclusions_used(exclusions, joined);
    std::vector<int> nodes = joined.passed_over;
    nodes.insert(nodes.end(), joined.not_chosen.begin(), joined.not_chosen.end());
    return std::pair(nodes, nodes.empty() ? check_match(manifest, joined, options) : MatchReport{});
  };
  // A saved node that one rank passes over is unexpected only if no other rank asks for it. If
  // there are such nodes, the decision waits for one more round.
  std::vector<int> doubtful;
  std::tie(doubtful, report) =
      session.gather_deduplicated({wire::encode(match.mismatches)}, decide);
  if (doubtful.empty()) return std::move(match.result);
  std::vector<int> asked;
  std::ranges::copy_if(doubtful, std::back_inserter(asked),
                       [&](int node) { return match.asked.at(node); });
  report = session.gather(asked, [&](const auto& all) {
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
  const auto saved_a_version = [&](int node) {
    return session.size() == manifest.world_size &&
           Versions(manifest, tree, node).saved_by(session.rank()) != kNone;
  };
  LayoutChanges changes;
  for (const auto& [array, boxes] : wanted) {
    if (!differing.contains(array) || manifest.arrays[array].is_value) continue;
    if (saved_a_version(differing[array]) &&
        !are_boxes_held(manifest, array, session.rank(), boxes)) {
      changes.resharded.push_back(differing[array]);
    }
  }
  changes = session.gather(changes, join_changes);
  std::vector<std::string> from_lowest;
  for (int& array : arrays) {
    if (!differing.contains(array)) continue;
    const int node = differing[array];
    if (saved_a_version(node) && !std::ranges::binary_search(changes.resharded, node)) continue;
    const Versions versions(manifest, tree, node);
    const int chosen = versions.substitute(from_rank);
    if (chosen == kNone) {
      fail({.code = ErrorCode::Mismatch, .key = dotted_name(manifest.nodes, node)},
           versions.explain_choice(from_rank));
    }
    if (can_stand_in(manifest, manifest.nodes[chosen], array)) array = manifest.nodes[chosen].array;
    if (!from_rank) from_lowest.push_back(in_quotes(dotted_name(manifest.nodes, node)));
  }
  if (!from_lowest.empty()) session.warn({lowest_rank_warning(manifest, from_lowest)});
  return arrays;
}

}  // namespace shardkeep
