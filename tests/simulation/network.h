// One job's rendezvous store, and the links between its ranks.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <tuple>
#include <unordered_map>

#include "chaos.h"
#include "communication/group.h"

namespace shardkeep::simulation {

class Network {
 public:
  /// The keys may outlast a job, so that the next meets what that one left.
  using Keys = std::unordered_map<std::string, std::string>;

  Network(Chaos& chaos, Keys& keys, int ranks) : chaos_(&chaos), keys_(&keys), ranks_(ranks) {}

  /// The store goes down if this process dies.
  void host_store_in(const Process& process) { host_ = &process; }

  /// With a `host`, the group has a Combiner. Call it on the rank's own process.
  std::unique_ptr<Group> make_group(int rank, std::optional<int> host);

 private:
  class Member;
  class Wire;
  class HostCombiner;

  /// The key-value store of one host, and the process that serves it.
  struct HostStore {
    Keys keys;
    const Process* server = nullptr;
  };

  void perform(std::string_view verb, std::string_view object, const Poll& poll,
               const std::function<void()>& effect);
  void ask_store(std::string_view verb, std::string_view key, const Poll& poll,
                 const std::function<void()>& effect);
  void wait_until(const std::function<bool()>& done, const Poll& poll);

  Chaos* chaos_;
  Keys* keys_;
  int ranks_;
  const Process* host_ = nullptr;
  bool is_store_lost_ = false;
  std::map<std::string, HostStore> host_stores_;
  /// By the link's name, the sender, the receiver and the ticket's number.
  std::map<std::tuple<std::string, int, int, int>, std::string> in_transit_;
};

}  // namespace shardkeep::simulation
