// What a seed stands for: the storage, and the jobs that run on it.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "dice.h"
#include "engine/step_directory.h"
#include "model.h"

namespace shardkeep::simulation {

enum class Storage : std::uint8_t { SharedDisk, PrivateDisks, CachingMount, Bucket };

struct JobPlan {
  /// The host of each rank.
  std::vector<int> hosts;
  Sharding sharding = Sharding::Rows;
  int saves = 0;
  bool saves_in_background = false;
  /// Whether each rank writes several files.
  bool has_lanes = false;
  /// Whether a manager first saves the newest step once more.
  bool repeats_step = false;
  /// Whether the rendezvous store dies with rank 0.
  bool hosts_store = false;
  Time clock_error{0};
};

/// One life of the training job, and the load that judges what it leaves.
struct Act {
  JobPlan job;
  /// These start at about the time of the job's last save.
  std::optional<JobPlan> rival = {};
  std::optional<JobPlan> reader = {};
  /// See Chaos::arm.
  int rarity = 0;
  bool spares_first_save = false;
  bool ends_in_power_cut = false;
  /// A host whose disk is then lost for good.
  std::optional<int> lost_host = {};
  JobPlan judge;
};

struct Scenario {
  Storage storage = Storage::SharedDisk;
  /// The disk of each host.
  std::vector<int> disks = {0};
  Time miss_life{0};
  Time listing_life{0};
  Time timeout = std::chrono::seconds(4);
  int copies = 1;
  /// With a manager.
  std::optional<StepStyle> style = {};
  int keep = 0;
  std::vector<Act> acts;

  static Scenario draw(std::uint64_t seed);
  [[nodiscard]] std::string describe() const;
};

}  // namespace shardkeep::simulation
