#include "communication/call.h"

#include <algorithm>

#include "base/advice.h"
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
    fail(ErrorCode::PathsDiffer, "ranks disagree on the path: rank 0 has ", first.resolved_path,
         " but rank ", other - arrivals.begin(), " has ", other->call.resolved_path,
         advice(Advice::PassSamePath));
  }
}

}  // namespace

JoinResult check_arrivals(const std::vector<Arrival>& arrivals) {
  const Arrival& ahead = *std::ranges::max_element(arrivals, {}, &Arrival::number);
  JoinResult roll{{}, ahead.number};
  for (int rank = 0; rank < std::ssize(arrivals); ++rank) {
    const Call& call = arrivals[rank].call;
    const auto is_this = [&](const Call& other) { return other.resembles(call); };
    if (arrivals[rank].number == ahead.number || std::ranges::none_of(ahead.abandoned, is_this)) {
      continue;
    }
    if (call.resembles(ahead.call)) {
      fail("rank ", rank, " missed an earlier ", call.verb,
           " with this path, and may now be a step behind the others; restart the job, or make "
           "sure that all ranks are at one step and use another path once");
    }
    roll.late.push_back(rank);
  }
  if (roll.late.empty()) require_agreement(arrivals);
  return roll;
}

}  // namespace shardkeep
