#include "group/call.h"

#include <algorithm>
#include <set>

#include "base/error.h"

namespace shardkeep {
namespace {

void require_agreement(const std::vector<Arrival>& arrivals) {
  const Call& first = arrivals.front().call;
  const auto first_to_differ = [&](std::string Call::* part) {
    return std::ranges::find_if(
        arrivals, [&](const Arrival& arrival) { return arrival.call.*part != first.*part; });
  };
  if (const auto other = first_to_differ(&Call::verb); other != arrivals.end()) {
    fail("ranks disagree on the call: rank 0 called ", first.verb, " but rank ",
         other - arrivals.begin(), " called ", other->call.verb,
         "; every rank must make the same calls in the same order");
  }
  const auto other = first_to_differ(&Call::resolved_path);
  if (other != arrivals.end() && first_to_differ(&Call::typed_path) != arrivals.end()) {
    fail("ranks disagree on the path: rank 0 has ", first.resolved_path, " but rank ",
         other - arrivals.begin(), " has ", other->call.resolved_path,
         "; pass the same path on all, or group=\"self\" for a checkpoint of one rank alone");
  }
}

}  // namespace

Roll call_roll(const std::vector<Arrival>& arrivals) {
  Roll roll;
  std::set<std::pair<std::int64_t, std::string>> abandoned;
  for (const Arrival& arrival : arrivals) {
    roll.number = std::max(roll.number, arrival.number);
    abandoned.insert(arrival.abandoned.begin(), arrival.abandoned.end());
  }
  for (int rank = 0; rank < std::ssize(arrivals); ++rank) {
    const Arrival& arrival = arrivals[rank];
    const auto is_this_call = [&](const auto& call) {
      return call.first >= arrival.number && call.second == arrival.call.signature();
    };
    if (arrival.number < roll.number && std::ranges::any_of(abandoned, is_this_call)) {
      roll.late.push_back(rank);
    }
  }
  if (roll.late.empty()) require_agreement(arrivals);
  return roll;
}

}  // namespace shardkeep
