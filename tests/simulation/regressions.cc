#include "regressions.h"

namespace shardkeep::simulation {
namespace {

using namespace std::chrono_literals;

/// The syncs within a step's directory that come before the one after its manifest's rename.
constexpr int kSyncsBeforeRename = 5;

JobPlan loader() { return {.hosts = {0}}; }
JobPlan saver(int saves) { return {.hosts = {0}, .saves = saves}; }

/// A job dies between creating a parent directory and syncing that. The next finds it there.
Regression unsynced_parent() {
  return {"unsynced-parent",
          {.acts = {{.job = saver(1), .judge = loader()},
                    {.job = saver(1), .ends_in_power_cut = true, .judge = loader()}}},
          {{"job0", "fsync", "/", 0, Fault::KillJob}}};
}

/// A job is killed as it prunes a step, and a power cut undoes some of its removals.
Regression half_pruned_step() {
  return {"half-pruned-step",
          {.style = StepStyle::Native,
           .keep = 1,
           .acts = {{.job = saver(2), .ends_in_power_cut = true, .judge = loader()}}},
          {{"job0", "remove", "step-1/data.", 1, Fault::KillJob}}};
}

/// Another job deletes the files of a save that is about to copy them. The other job pauses so that
/// its save is the later one. Both ranks pause so that the files are gone when they list them.
Regression copy_of_deleted_file() {
  return {
      "copy-of-deleted-file",
      {.disks = {0, 0},
       .copies = 2,
       .acts = {{.job = {.hosts = {0, 1}, .saves = 1}, .other_job = saver(1), .judge = loader()}}},
      {{"job0", "list", "data.", 0, Fault::Pause},
       {"job1", "list", "data.", 0, Fault::Pause},
       {"other0", "mkdir", "", 0, Fault::Pause}}};
}

/// A peer can no longer serve a file that an overwrite has deleted.
Regression overtaken_peer() {
  return {"overtaken-peer",
          {.storage = Storage::PrivateDisks,
           .disks = {0, 1, 2},
           .copies = 2,
           .acts = {{.job = {.hosts = {0, 1, 2}, .saves = 2},
                     .reader = JobPlan{.hosts = {0, 1, 2}},
                     .judge = {.hosts = {0, 1, 2}}}}},
          {{"job0", "rename", "manifest", 1, Fault::Pause},
           {"reader0", "read", "distcp", 1, Fault::Pause}}};
}

/// A stale listing hides from a reader the save that has overtaken it.
Regression hidden_successor() {
  return {"hidden-successor",
          {.storage = Storage::CachingMount,
           .disks = {0, 0},
           .listing_life = 1s,
           .acts = {{.job = saver(2), .reader = JobPlan{.hosts = {1}}, .judge = loader()}}},
          {{"job0", "rename", "manifest", 1, Fault::Pause},
           {"reader0", "read", ".metadata", 0, Fault::Pause},
           {"reader0", "list", "data.", 0, Fault::Pause}}};
}

/// A step is pruned just before a reader opens its manifest, which a stale listing goes on showing.
/// The reader tries again, and the mount answers from its cache of missing files.
Regression cached_miss() {
  return {"cached-miss",
          {.storage = Storage::CachingMount,
           .disks = {0, 0},
           .miss_life = 500ms,
           .listing_life = 1s,
           .style = StepStyle::Native,
           .keep = 1,
           .acts = {{.job = saver(2), .reader = JobPlan{.hosts = {1}}, .judge = loader()}}},
          {{"job0", "rename", "manifest", 1, Fault::Pause},
           {"reader0", "open", "manifest", 0, Fault::Pause}}};
}

/// Another job replaces .metadata just before a save checks the size of its own.
Regression crossed_indexes() {
  return {"crossed-indexes",
          {.storage = Storage::Bucket,
           .acts = {{.job = saver(2),
                     .other_job = JobPlan{.hosts = {0, 0}, .saves = 1},
                     .judge = loader()}}},
          {{"job0", "head", ".metadata", 1, Fault::Pause}}};
}

/// Another job removes a data directory just after a rank has found that it exists.
Regression vanished_directory() {
  return {
      "vanished-directory",
      {.acts = {{.job = {.hosts = {0, 0}, .saves = 1}, .other_job = saver(1), .judge = loader()}}},
      {{"job", "stat", "data.", 0, Fault::Pause}}};
}

/// A bucket reports that it has not taken the manifest, and takes it later.
Regression late_manifest() {
  return {"late-manifest",
          {.storage = Storage::Bucket, .acts = {{.job = saver(3), .judge = loader()}}},
          {{"job0", "put", "manifest", 0, Fault::Delay}}};
}

/// The run goes back to a step whose deletion has got no further than its .metadata.
Regression half_deleted_target() {
  return {"half-deleted-target",
          {.style = StepStyle::Native,
           .keep = 1,
           .acts = {{.job = saver(2), .judge = loader()},
                    {.job = {.hosts = {0}, .goes_back = 1, .every = 100}, .judge = loader()}}},
          {{"job0", "remove", "manifest", 0, Fault::KillJob}}};
}

/// The save of step 5 fails between renaming its manifest and syncing that. The next job goes back
/// to an earlier step, indexes the run, and also fails to sync step 5. A power cut undoes the
/// rename. The cue stands twice, once for each of the two syncs that fail.
Regression unsynced_indexed_step() {
  return {"unsynced-indexed-step",
          {.style = StepStyle::Native,
           .is_indexed = true,
           .acts = {{.job = saver(1), .judge = loader()},
                    {.job = {.hosts = {0}, .saves = 1, .leap = 4}, .judge = loader()},
                    {.job = {.hosts = {0}, .saves = 1, .goes_back = 1},
                     .ends_in_power_cut = true,
                     .judge = loader()}}},
          {{"job0", "fsync", "step-5", kSyncsBeforeRename, Fault::Failure},
           {"job0", "fsync", "step-5", kSyncsBeforeRename, Fault::Failure}}};
}

/// A job is killed between the rename of a manifest and its sync. An evaluator pins that step, and
/// then the power fails.
Regression unsynced_pinned_step() {
  return {"unsynced-pinned-step",
          {.style = StepStyle::Native,
           .acts = {{.job = saver(1),
                     .evaluator = JobPlan{.hosts = {0}, .pins = true},
                     .ends_in_power_cut = true,
                     .judge = loader()}}},
          {{"job0", "fsync", "step-1", kSyncsBeforeRename, Fault::KillJob}}};
}

/// A job goes back one step and saves the abandoned step again, but cannot write the next index.
Regression stale_index() {
  constexpr int kIndexesOfFirstJob = 2;
  return {"stale-index",
          {.style = StepStyle::Native,
           .is_indexed = true,
           .acts = {{.job = saver(3), .judge = loader()},
                    {.job = {.hosts = {0}, .saves = 1, .goes_back = 1}, .judge = loader()}}},
          {{"job0", "create", ".steps", kIndexesOfFirstJob, Fault::Failure}}};
}

/// A disk has room for two saves, and a job is killed with the second half written.
Regression full_disk(const char* name, std::optional<StepStyle> style) {
  return {name,
          {.style = style,
           .keep = style ? 1 : 0,
           .room = 2,
           .acts = {{.job = saver(2), .judge = loader()},
                    {.job = {.hosts = {0}, .saves = 1, .leap = 4}, .judge = loader()}}},
          {{"job0", "rename", "manifest", 1, Fault::KillJob}}};
}

/// A save cannot write the note that accounts for its files. The job is killed at its next commit.
Regression unwritten_note() {
  Regression regression = full_disk("unwritten-note", StepStyle::Native);
  regression.scenario.acts.front().job.saves = 3;
  regression.cues.push_back({.process = "job0",
                             .verb = "create",
                             .part_of_name = ".saving",
                             .skipped = 1,
                             .fault = Fault::Failure});
  return regression;
}

/// A power cut brings back the data of a pruned step, on a disk that has room for two saves.
Regression revived_data() {
  return {"revived-data",
          {.style = StepStyle::Native,
           .keep = 1,
           .room = 2,
           .acts = {{.job = saver(2), .ends_in_power_cut = true, .judge = loader()},
                    {.job = saver(2), .ends_in_power_cut = true, .judge = loader()},
                    {.job = saver(2), .judge = loader()}}},
          {}};
}

/// One host is slow to begin a second copy, and is then killed. The disk with the first is lost.
Regression slow_second_copy() {
  return {"slow-second-copy",
          {.storage = Storage::PrivateDisks,
           .disks = {0, 1, 2},
           .copies = 2,
           .acts = {{.job = {.hosts = {0, 1, 2}, .saves = 1},
                     .lost_host = 1,
                     .judge = {.hosts = {0, 1, 2}}}}},
          {{"job2", "create", "1.distcp", 0, Fault::Pause},
           {"job2", "write", "1.distcp", 0, Fault::KillRank}}};
}

/// The network changes a message of a shared read, after so many that it has left alone.
Regression damaged_transfer(const char* name, std::int64_t earlier_transfers) {
  const JobPlan team{.hosts = {0, 0}, .sharding = Sharding::Columns, .shares_reads = true};
  return {name,
          {.acts = {{.job = saver(1), .judge = loader()},
                    {.job = saver(1), .reader = team, .judge = loader()}}},
          {{"reader", "deliver", "", earlier_transfers, Fault::Failure}}};
}

/// Steps last about as long as the news of a preemption takes to spread, so ranks would pass some
/// while they agree on one.
Regression drifting_preemption() {
  const JobPlan job{
      .hosts = {0, 0, 0, 0}, .every = 100, .preemption = {{0, 0}}, .longest_step = 60ms};
  return {"drifting-preemption",
          {.style = StepStyle::Native, .keep = 2, .acts = {{.job = job, .judge = loader()}}},
          {}};
}

/// Without any fault, a rank comes to a save after its host's speaker has stopped waiting for it.
Regression late_for_speaker() {
  const JobPlan job{.hosts = {0, 1, 1, 1}, .saves = 2, .longest_step = 1500ms, .combines = true};
  return {"late-for-speaker",
          {.disks = {0, 0},
           .style = StepStyle::Native,
           .keep = 2,
           .acts = {{.job = job, .judge = loader()}}},
          {}};
}

/// A stable file goes bad in the step that the next save would share it with.
Regression rotten_source(const char* name, Storage storage) {
  // In a bucket that is the step before, and on a disk the one before that.
  const int keep = storage == Storage::Bucket ? 1 : 2;
  const JobPlan job{.hosts = {0}, .saves = keep + 1, .rots_before_save = keep};
  return {name,
          {.storage = storage,
           .style = StepStyle::Native,
           .keep = keep,
           .frozen_for = 1000,
           .acts = {{.job = job, .judge = loader()}}},
          {}};
}

/// A job leaves steps in its local tier, goes on from the root on other hosts whose clocks are
/// behind, and comes back.
Regression stale_local_tier() {
  const JobPlan away{.hosts = {1}, .saves = 1, .clock_error = -1h, .drains_at_end = true};
  return {"stale-local-tier",
          {.disks = {0, 0},
           .style = StepStyle::Native,
           .keep = 2,
           .tiers = TierPlan{.root_every = 100},
           .acts = {{.job = {.hosts = {0}, .saves = 1, .drains_at_end = true}, .judge = loader()},
                    {.job = saver(2), .judge = loader()},
                    {.job = away, .judge = loader()},
                    {.job = saver(0), .judge = loader()}}},
          {}};
}

/// After a clock has gone back, a new save's id has the same number as that of a step that was lost
/// with a host, and has been deleted. The new one must not be taken for the lost one.
Regression successor_of_lost_step() {
  const JobPlan ahead{.hosts = {0, 1}, .saves = 1, .clock_error = 1h, .drains_at_end = true};
  const auto job = [](int saves) { return JobPlan{.hosts = {0, 1}, .saves = saves}; };
  return {"successor-of-lost-step",
          {.disks = {0, 0},
           .style = StepStyle::Native,
           .keep = 2,
           .tiers = TierPlan{.root_every = 100, .hosts_per_set = 2},
           .acts = {{.job = ahead, .judge = loader()},
                    {.job = job(2), .lost_host = 1, .judge = loader()},
                    {.job = job(1), .judge = loader()},
                    {.job = job(0), .judge = loader()}}},
          {}};
}

/// A step that has been drained is damaged in the local tier.
Regression mended_local_step() {
  const JobPlan job{.hosts = {0, 1}, .saves = 1, .drains_at_end = true};
  return {"mended-local-step",
          {.disks = {0, 0},
           .style = StepStyle::Native,
           .keep = 2,
           .tiers = TierPlan{.hosts_per_set = 2},
           .acts = {{.job = job, .judge = loader(), .damage = Damage::Data},
                    {.job = job, .judge = loader()}}},
          {}};
}

/// The root is away while steps that it keeps for good come and go in the local tier.
Regression late_milestones() {
  const JobPlan job{.hosts = {0}, .saves = 6, .drains_at_end = true, .root_outage = 1800ms};
  return {"late-milestones",
          {.storage = Storage::Bucket,
           .style = StepStyle::Native,
           .keep = 1,
           .tiers = TierPlan{.local_keep = 1, .keep_every = 2},
           .acts = {{.job = job, .judge = loader()}}},
          {}};
}

/// Rank 0 looks for a drained step in a root that is away. The error must name the root, and so the
/// other ranks must not give up on rank 0 first.
Regression blamed_for_outage() {
  const JobPlan job{.hosts = {0, 1, 2}, .saves = 1, .drains_at_end = true};
  JobPlan cut_off = job;
  cut_off.root_outage = 1h;
  return {"blamed-for-outage",
          {.storage = Storage::Bucket,
           .disks = {0, 0, 0},
           .style = StepStyle::Native,
           .keep = 2,
           .tiers = TierPlan{.local_keep = 1, .local_room = 1, .hosts_per_set = 3},
           .acts = {{.job = job, .judge = loader()}, {.job = cut_off, .judge = loader()}}},
          {}};
}

}  // namespace

std::vector<Regression> regressions() {
  return {unsynced_parent(),
          half_pruned_step(),
          copy_of_deleted_file(),
          overtaken_peer(),
          hidden_successor(),
          cached_miss(),
          crossed_indexes(),
          vanished_directory(),
          late_manifest(),
          half_deleted_target(),
          unsynced_indexed_step(),
          unsynced_pinned_step(),
          stale_index(),
          full_disk("full-path", std::nullopt),
          full_disk("full-root", StepStyle::Native),
          unwritten_note(),
          revived_data(),
          slow_second_copy(),
          damaged_transfer("damaged-greeting", 0),
          damaged_transfer("damaged-wants", 6),
          damaged_transfer("damaged-elements", 8),
          drifting_preemption(),
          late_for_speaker(),
          rotten_source("rotten-link", Storage::SharedDisk),
          rotten_source("rotten-object", Storage::Bucket),
          stale_local_tier(),
          successor_of_lost_step(),
          mended_local_step(),
          late_milestones(),
          blamed_for_outage()};
}

}  // namespace shardkeep::simulation
