#include "world.h"

#include "format/file_names.h"
#include "store/directory_store.h"
#include "store/object_store.h"

namespace shardkeep::simulation {

World::World(const Scenario& scenario, Chaos& chaos)
    : scenario(&scenario), chaos(&chaos), disks_(scenario.disks.back() + 1), server_(chaos) {
  const HostFiles::Remoteness remoteness{scenario.storage == Storage::CachingMount,
                                         scenario.miss_life, scenario.listing_life};
  for (const int disk : scenario.disks) hosts_.emplace_back(chaos, disks_[disk], remoteness);
  chaos.cut_power = [this](int host) { cut_power(host); };
}

std::unique_ptr<Store> World::open_store(int host) {
  if (scenario->storage == Storage::Bucket) {
    return make_object_store("s3://runs/a", server_.make_client(), chaos->scheduler());
  }
  const bool is_local = scenario->storage != Storage::CachingMount;
  return make_directory_store(
      "/runs/a", hosts_[host],
      {is_local ? Mount::Kind::Local : Mount::Kind::Nfs, "/", std::to_string(host)},
      chaos->scheduler());
}

void World::cut_power(int host) {
  chaos->count(Event::PowerCut);
  const int disk = scenario->disks[host];
  const bool has_disk = scenario->storage != Storage::Bucket;
  for (Process& process : chaos->scheduler().processes()) {
    process.is_dead |= has_disk ? scenario->disks[process.host] == disk : process.host == host;
  }
  disks_[disk].cut_power(chaos->dice(), chaos->counters());
  for (HostFiles& files : hosts_) files.forget_listings_without("");
}

void World::lose_disk(int host) {
  chaos->count(Event::LostDisk);
  lost_disk_ = scenario->disks[host];
  disks_[lost_disk_].wipe();
}

void World::expire_blinding_listings() {
  for (HostFiles& files : hosts_)
    files.forget_listings_without(scenario->style ? "" : kDcpIndexName);
}

void World::report(const std::string& violation) {
  if (violation.empty() || !violation_.empty()) return;
  violation_ = violation;
  chaos->trace().note(chaos->scheduler().now(), "", "VIOLATION", violation);
}

}  // namespace shardkeep::simulation
