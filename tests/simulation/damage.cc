#include "damage.h"

#include "manifest/file_names.h"

namespace shardkeep::simulation {
namespace {

void cut_short(Store& store, const std::string& name) {
  const auto bytes = read_file(store, name, limits::kMiB);
  if (bytes) store.replace(name, name + ".cut", bytes_of(bytes->substr(0, bytes->size() / 2)));
}

}  // namespace

void damage_latest_step(World& world, Damage damage) {
  if (!world.latest) return;
  const Ledger::Loaded latest = *world.latest;
  const int version = latest.version.value_or(0);
  if (version == 0 || !world.ledger.is_last_word(version) || world.has_had_stragglers()) return;
  const auto& [step, id, unused] = latest;
  const std::vector<int>& disks = world.scenario->disks;
  for (int host = 0; host < std::ssize(disks); ++host) {
    if (host > 0 && disks[host] == disks[host - 1]) continue;
    const auto store = world.open_store(host, step_name(StepStyle::Native, step));
    if (damage == Damage::Manifest) {
      store->remove(kDcpIndexName);
      cut_short(*store, manifest_name(id));
      continue;
    }
    for (const std::string& name : store->list(data_directory(id)).value_or(Group::Keys{})) {
      cut_short(*store, data_directory(id) + "/" + name);
    }
  }
  world.ledger.note_damage(version);
  world.chaos->count(Event::DamagedStep);
}

void rot_step(World& world, int host, Tier tier) {
  const auto store = tier == Tier::Local ? world.open_local_store(host) : world.open_store(host);
  const std::vector<std::int64_t> steps = RootListing::of(*store, StepStyle::Native).steps;
  if (steps.empty()) return;
  const std::string step =
      step_name(StepStyle::Native, tier == Tier::Local ? steps.back() : steps.front());
  for (const std::string& id : Listing::of(store->list(step)).data_ids) {
    const std::string data = step + "/" + data_directory(id);
    for (const std::string& name : store->list(data).value_or(Group::Keys{})) {
      world.rot(host, concat(data, "/", name), tier);
    }
  }
}

}  // namespace shardkeep::simulation
