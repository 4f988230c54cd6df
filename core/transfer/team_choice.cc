// Ranks with equal sketches form a group, and each group joins the team that it overlaps most.
#include "transfer/team_choice.h"

#include <algorithm>
#include <map>
#include <set>
#include <unordered_map>

#include "base/bytes.h"

namespace shardkeep {
namespace {

using Wish = ReadInterest::Wish;

/// The finalizer of SplitMix64, which spreads any change of a number over all bits.
std::uint64_t scramble(std::uint64_t bits) {
  bits = (bits ^ (bits >> 30U)) * 0xBF58476D1CE4E5B9U;
  bits = (bits ^ (bits >> 27U)) * 0x94D049BB133111EBU;
  return bits ^ (bits >> 31U);
}

bool is_overlap(std::size_t common_hashes, const ReadInterest& interest) {
  return common_hashes > 0 && common_hashes * limits::kLeastOverlap >= interest.sketch.size();
}

/// The ranks that wish to share, in groups that each have one sketch and fit in a team. Groups that
/// want more come first, so that those which want a part of the same can join them.
std::vector<Ranks> group_alike(const std::vector<ReadInterest>& interests) {
  std::map<std::vector<std::uint64_t>, Ranks> by_sketch;
  for (int rank = 0; rank < std::ssize(interests); ++rank) {
    if (interests[rank].wish != Wish::ReadAlone) by_sketch[interests[rank].sketch].push_back(rank);
  }
  std::vector<Ranks> groups;
  for (auto& [sketch, ranks] : by_sketch) {
    std::ranges::sort(ranks, {},
                      [&](int rank) { return std::pair(interests[rank].machine, rank); });
    const std::int64_t count = ceil_div(std::ssize(ranks), limits::kTeamRanks);
    for (std::int64_t i = 0; i < count; ++i) {
      groups.emplace_back(ranks.begin() + (std::ssize(ranks) * i / count),
                          ranks.begin() + (std::ssize(ranks) * (i + 1) / count));
    }
  }
  std::ranges::sort(groups, {}, [&](const Ranks& group) {
    return std::pair(-interests[group.front()].bytes, group.front());
  });
  return groups;
}

std::vector<Ranks> join_groups(const std::vector<Ranks>& groups,
                               const std::vector<ReadInterest>& interests) {
  std::vector<Ranks> teams;
  std::unordered_map<std::uint64_t, std::size_t> last_team_with;  // by hash
  for (const Ranks& group : groups) {
    const ReadInterest& interest = interests[group.front()];
    std::map<std::size_t, std::size_t> common;  // by team, of those that have room
    for (const std::uint64_t hash : interest.sketch) {
      const auto found = last_team_with.find(hash);
      if (found == last_team_with.end()) continue;
      if (teams[found->second].size() + group.size() <= limits::kTeamRanks) ++common[found->second];
    }
    const auto best = std::ranges::max_element(common, {}, [](auto team) { return team.second; });
    const bool joins = best != common.end() && is_overlap(best->second, interest);
    const std::size_t team = joins ? best->first : teams.size();
    if (!joins) teams.emplace_back();
    teams[team].insert(teams[team].end(), group.begin(), group.end());
    for (const std::uint64_t hash : interest.sketch) last_team_with[hash] = team;
  }
  return teams;
}

/// Sets TeamAssignment::has_neighbour.
void find_neighbours(const std::vector<ReadInterest>& interests,
                     std::vector<TeamAssignment>& assignments) {
  std::map<std::uint32_t, Ranks> by_machine;
  for (int rank = 0; rank < std::ssize(interests); ++rank) {
    by_machine[interests[rank].machine].push_back(rank);
  }
  for (const auto& [machine, ranks] : by_machine) {
    std::unordered_map<std::uint64_t, int> wanters;
    for (const int rank : ranks) {
      for (const std::uint64_t hash : interests[rank].sketch) ++wanters[hash];
    }
    for (const int rank : ranks) {
      const auto common = std::ranges::count_if(
          interests[rank].sketch, [&](std::uint64_t hash) { return wanters[hash] > 1; });
      assignments[rank].has_neighbour = is_overlap(common, interests[rank]);
    }
  }
}

}  // namespace

ReadInterest sketch_wants(const std::vector<Want>& wants,
                          const std::function<LocatedPiece(PieceId)>& locate,
                          std::int64_t block_bytes) {
  ReadInterest interest;
  std::set<std::uint64_t> lowest;
  for_each_wanted_piece(wants, [&](std::span<const Want> of_piece) {
    const LocatedPiece piece = locate(of_piece.front().id);
    const Cells cells(piece, block_bytes);
    const std::uint64_t seed = scramble(scramble(piece.id.array + 1) + piece.id.piece);
    for (const std::int64_t cell : cells.touched_by(of_piece)) {
      const std::int64_t bytes = std::max<std::int64_t>(cells.end(cell) - cells.begin(cell), 1);
      interest.bytes += bytes;
      // Dividing by the size makes a cell the likelier to be among the lowest, the larger it is.
      const std::uint64_t hash = scramble(seed + cell) / static_cast<std::uint64_t>(bytes);
      if (lowest.size() == limits::kSketchedCells && hash > *lowest.rbegin()) continue;
      lowest.insert(hash);
      if (lowest.size() > limits::kSketchedCells) lowest.erase(std::prev(lowest.end()));
    }
  });
  interest.sketch.assign(lowest.begin(), lowest.end());
  return interest;
}

std::vector<TeamAssignment> choose_teams(const std::vector<ReadInterest>& interests) {
  std::vector<TeamAssignment> assignments(interests.size());
  bool has_teams = false;
  bool depends_on_timing = false;
  for (Ranks& team : join_groups(group_alike(interests), interests)) {
    std::ranges::sort(team);
    const ReadInterest& first = interests[team.front()];
    TeamAssignment assignment{
        .members = team, .request_bytes = first.request_bytes, .gap_bytes = first.gap_bytes};
    bool is_unsure = false;
    bool spans_machines = false;
    for (const int rank : team) {
      const ReadInterest& interest = interests[rank];
      assignment.request_bytes = std::min(assignment.request_bytes, interest.request_bytes);
      assignment.gap_bytes = std::min(assignment.gap_bytes, interest.gap_bytes);
      is_unsure |= interest.wish == Wish::ShareIfStorageIsSlow;
      spans_machines |= interest.machine != first.machine;
    }
    // Within one machine, the page cache spares a file system the second read.
    if (team.size() == 1 || first.sketch.empty() || (is_unsure && !spans_machines)) continue;
    has_teams = true;
    depends_on_timing |= is_unsure;
    for (const int rank : team) assignments[rank] = assignment;
  }
  for (TeamAssignment& assignment : assignments) {
    assignment.has_job_teams = has_teams;
    assignment.depends_on_timing = depends_on_timing;
  }
  find_neighbours(interests, assignments);
  return assignments;
}

}  // namespace shardkeep
