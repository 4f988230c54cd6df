// All that outlasts a job in one run: the hosts, their storage, and the record of what happened.
#pragma once

#include <deque>
#include <string>

#include "host_files.h"
#include "ledger.h"
#include "manager/manager.h"
#include "network.h"
#include "object_server.h"
#include "scenario.h"
#include "tier_ledger.h"

namespace shardkeep::simulation {

class World {
 public:
  World(const Scenario& scenario, Chaos& chaos);

  /// The core's own Store for the path that all jobs use, or a directory in it, as `host` sees it.
  std::unique_ptr<Store> open_store(int host, const std::string& name = "");

  /// The same for the host's local tier.
  std::unique_ptr<Store> open_local_store(int host, const std::string& name = "");

  /// Flips the last bit of a file in place, so that all its hard links have the damage.
  void rot(int host, const std::string& name, Tier tier);
  /// Takes down the host's disk, and all hosts that use it.
  void cut_power(int host);
  void lose_disk(int host);
  [[nodiscard]] bool has_lost_disk(int host) const { return scenario->disks[host] == lost_disk_; }
  [[nodiscard]] bool has_had_stragglers() const { return server_.has_had_stragglers(); }

  /// Whether a reader beside a job must get a checkpoint. Under a manager, a stale listing may go
  /// on showing just the steps that are gone, and another job may prune what the other has
  /// committed.
  [[nodiscard]] bool owes_readers() const;

  /// A listing from before a directory's first commit hides that from any reader, and so does an
  /// old one of a manager's root. Jobs are taken to start after such ones have expired.
  void expire_blinding_listings();

  /// Keeps the first that is not empty.
  void report(const std::string& violation);
  [[nodiscard]] const std::string& violation() const { return violation_; }

  const Scenario* scenario;
  Chaos* chaos;
  Ledger ledger;
  TierLedger tier_ledger;
  bool has_local_damage = false;
  /// For each preempted job, the step at which each of its ranks stopped, or -1.
  std::map<int, std::set<std::int64_t>> stops;
  /// What the last judge resumed from.
  std::optional<Ledger::Loaded> latest;
  /// The longest that a call has gone on past its deadline, while its process could run.
  Time worst_overrun{0};

 private:
  std::deque<Disk> disks_;
  std::deque<HostFiles> hosts_;
  std::deque<Disk> local_disks_;
  std::deque<HostFiles> local_files_;
  ObjectServer server_;
  int lost_disk_ = kNone;
  std::string violation_;
};

}  // namespace shardkeep::simulation
