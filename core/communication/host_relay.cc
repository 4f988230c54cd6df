// Stamped values in a host's store, and the two rounds that set those stores up.
#include "communication/host_relay.h"

#include <map>

#include "communication/session.h"

namespace shardkeep {
namespace {

/// What rank 0 tells a rank of its host.
struct HostPlan {
  int speaker = 0;
  /// The other ranks of the host, for its speaker alone.
  std::vector<int> members = {};
  int speakers = 0;

  static auto fields(auto& self) { return std::tie(self.speaker, self.members, self.speakers); }
};

/// A host's speaker is its lowest rank. Rank 0 has enough to do, and speaks for nobody.
std::vector<HostPlan> plan_hosts(const std::vector<std::string>& names) {
  std::vector<HostPlan> plans(names.size());
  std::map<std::string, int> speakers;
  for (int rank = 1; rank < std::ssize(names); ++rank) {
    const int speaker = speakers.try_emplace(names[rank], rank).first->second;
    plans[rank].speaker = speaker;
    if (speaker != rank) plans[speaker].members.push_back(rank);
  }
  for (HostPlan& plan : plans) plan.speakers = static_cast<int>(speakers.size());
  return plans;
}

/// Runs `request`. Returns false if it fails by itself, or calls its Poll more than `patience`
/// times. What `poll` throws comes out.
bool completes(const std::function<void(const Poll&)>& request, const Poll& poll,
               std::int64_t patience) {
  bool is_in_poll = false;
  try {
    request([&] {
      is_in_poll = true;
      poll();
      is_in_poll = false;
      if (--patience < 0) fail(ErrorCode::TimedOut, "the host's store is silent");
    });
    return true;
  } catch (const Error&) {
    if (is_in_poll) throw;
    return false;
  }
}

}  // namespace

std::string HostRelay::key_of(Slot slot) const {
  return concat(prefix_, "slot", static_cast<int>(slot));
}

std::string HostRelay::key_of_rank(int rank) const { return concat(prefix_, "rank", rank); }

void HostRelay::put(const std::string& key, const std::string& stamp, const std::string& value,
                    const Poll& poll) {
  const std::string stamped = wire::encode(std::pair(stamp, value));
  attempt([&](const Poll& limited) { host_->store->set({{key, stamped}}, limited); }, poll);
}

std::optional<std::string> HostRelay::get(const std::string& key, const std::string& stamp,
                                          const Poll& poll) {
  std::optional<std::string> value;
  const auto request = [&](const Poll& limited) {
    const auto stored = std::move(host_->store->get({key}, limited).front());
    if (!stored) return;
    auto stamped = wire::decode<std::pair<std::string, std::string>>(*stored);
    if (stamped.first == stamp) value = std::move(stamped.second);
  };
  attempt(request, poll);
  return value;
}

void HostRelay::attempt(const std::function<void(const Poll&)>& request, const Poll& poll) {
  if (!is_usable()) return;
  is_broken_ = !completes(request, poll, limits::kRelayPatience / limits::kPollInterval);
}

void set_up_hosts(Session& session, Combiner& combiner) {
  const HostPlan plan = session.gather_scatter(combiner.host_name(), plan_hosts);
  const auto attempt = [&](const std::function<void(const Poll&)>& request) {
    completes(request, session.poll(), limits::kConnectPatience / limits::kPollInterval);
  };
  std::string address;
  if (!plan.members.empty()) attempt([&](const Poll& poll) { address = combiner.serve(poll); });
  address = session.gather_scatter(std::pair(plan.speaker, address), [](const auto& all) {
    std::vector<std::string> addresses;
    addresses.reserve(all.size());
    for (const auto& [speaker, own] : all) addresses.push_back(all.at(speaker).second);
    return addresses;
  });

  Host host{.speaker = plan.speaker, .members = plan.members, .speakers = plan.speakers};
  if (!address.empty()) {
    attempt([&](const Poll& poll) { host.store = combiner.reach(address, poll); });
  }
  combiner.set_host(std::make_shared<const Host>(std::move(host)));
}

}  // namespace shardkeep
