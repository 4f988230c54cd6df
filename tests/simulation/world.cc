#include "world.h"

#include <algorithm>

#include "manifest/file_names.h"
#include "store/directory_store.h"
#include "store/object_store.h"

namespace shardkeep::simulation {

World::World(const Scenario& scenario, Chaos& chaos)
    : scenario(&scenario), chaos(&chaos), disks_(scenario.disks.back() + 1), server_(chaos) {
  const HostFiles::Remoteness remoteness{scenario.storage == Storage::CachingMount,
                                         scenario.miss_life, scenario.listing_life};
  for (const int disk : scenario.disks) hosts_.emplace_back(chaos, disks_[disk], remoteness);
  for (Disk& disk : disks_) disk.room = scenario.room;
  for (std::size_t host = 0; scenario.tiers && host < scenario.disks.size(); ++host) {
    local_disks_.emplace_back().room = scenario.tiers->local_room;
    local_files_.emplace_back(chaos, local_disks_.back(), HostFiles::Remoteness{});
  }
  chaos.cut_power = [this](int host) { cut_power(host); };
}

std::unique_ptr<Store> World::open_store(int host, const std::string& name) {
  const std::string path = name.empty() ? "/runs/a" : "/runs/a/" + name;
  if (scenario->storage == Storage::Bucket) {
    return make_object_store("s3:/" + path, server_.make_client(name), chaos->scheduler());
  }
  const bool is_local = scenario->storage != Storage::CachingMount;
  return make_directory_store(
      path, hosts_[host],
      {is_local ? Mount::Kind::Local : Mount::Kind::Nfs, "/", std::to_string(host)},
      chaos->scheduler());
}

std::unique_ptr<Store> World::open_local_store(int host, const std::string& name) {
  return make_directory_store(name.empty() ? "/local" : "/local/" + name, local_files_[host],
                              {Mount::Kind::Local, "/", std::to_string(host)}, chaos->scheduler());
}

void World::rot(int host, const std::string& name, Tier tier) {
  const auto store = tier == Tier::Local ? open_local_store(host) : open_store(host);
  std::string bytes = read_file(*store, name, limits::kMiB).value_or("");
  if (bytes.empty()) return;
  bytes.back() ^= 1;
  if (store->traits().is_remote) {
    store->replace(name, "", bytes_of(bytes));
    return;
  }
  Disk& disk = tier == Tier::Local ? local_disks_[host] : disks_[scenario->disks[host]];
  Inode& inode = *disk.find(store->path_of(name));
  inode.write(0, bytes);
  inode.sync();
}

void World::cut_power(int host) {
  chaos->count(Event::PowerCut);
  const int disk = scenario->disks[host];
  const bool has_disk = scenario->storage != Storage::Bucket;
  for (Process& process : chaos->scheduler().processes()) {
    process.is_dead |= has_disk ? scenario->disks[process.host] == disk : process.host == host;
  }
  disks_[disk].cut_power(chaos->dice(), chaos->counters());
  for (int other = 0; other < std::ssize(local_disks_); ++other) {
    if (has_disk || other == host) local_disks_[other].cut_power(chaos->dice(), chaos->counters());
  }
  for (HostFiles& files : hosts_) files.forget_listings_without("");
}

void World::lose_disk(int host) {
  chaos->count(Event::LostDisk);
  if (scenario->tiers) {
    local_disks_[host].wipe();
    tier_ledger.note_lost_host();
    return;
  }
  lost_disk_ = scenario->disks[host];
  disks_[lost_disk_].wipe();
}

bool World::owes_readers() const {
  const bool has_other_job =
      std::ranges::any_of(scenario->acts, [](const Act& act) { return act.other_job.has_value(); });
  const bool is_unsure = scenario->listing_life > Time(0) || has_other_job || has_had_stragglers();
  return !chaos->has_struck() && !(scenario->style && is_unsure);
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
