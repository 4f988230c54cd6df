// Rank 0's check of the calls with which the ranks have arrived.
#include "communication/call.h"

#include <algorithm>
#include <utility>

#include "base/advice.h"
#include "base/error.h"

namespace shardkeep {
namespace {

bool has_similar(const std::vector<Call>& calls, const Call& call) {
  return std::ranges::any_of(calls, [&](const Call& other) { return other.resembles(call); });
}

void require_agreement(const std::vector<Arrival>& arrivals) {
  const Call& first = arrivals.front().call;
  const auto first_to_differ = [&](std::string Call::* part) {
    return std::ranges::find_if(
        arrivals, [&](const Arrival& arrival) { return arrival.call.*part != first.*part; });
  };
  if (const auto other = first_to_differ(&Call::verb); other != arrivals.end()) {
    fail(ErrorCode::Mismatch, "ranks disagree on the call: rank 0 called ", first.verb,
         " but rank ", other - arrivals.begin(), " called ", other->call.verb,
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

void CallHistory::note_abandoned(const Call& call) {
  if (!has_similar(abandoned, call)) abandoned.push_back(call);
}

void CallHistory::note_stale(const std::vector<std::string>& keys) {
  const std::scoped_lock lock(mutex_);
  stale_keys_.insert(stale_keys_.end(), keys.begin(), keys.end());
}

std::vector<std::string> CallHistory::take_stale() {
  const std::scoped_lock lock(mutex_);
  return std::exchange(stale_keys_, {});
}

JoinResult check_arrivals(const std::vector<Arrival>& arrivals) {
  const Arrival& ahead = *std::ranges::max_element(arrivals, {}, &Arrival::number);
  JoinResult result{.late = {},
                    .number = ahead.number,
                    .sets_up_hosts = std::ranges::any_of(arrivals, &Arrival::lacks_host)};
  for (int rank = 0; rank < std::ssize(arrivals); ++rank) {
    const Call& call = arrivals[rank].call;
    // A rank that is behind, but not with a call that was given up, has skipped those calls.
    if (arrivals[rank].number == ahead.number || !has_similar(ahead.abandoned, call)) continue;
    // Where the call that was given up resembles the present one, this rank may mean either.
    if (call.resembles(ahead.call)) {
      fail({.code = ErrorCode::Mismatch, .rank = rank}, "rank ", rank, " missed an earlier ",
           call.verb,
           " with this path, and may now be a step behind the others; restart the job, or make "
           "sure that all ranks are at one step and use another path once");
    }
    result.late.push_back(rank);
  }
  if (result.late.empty()) require_agreement(arrivals);
  return result;
}

}  // namespace shardkeep
