// What a run counts, so that no fault or scenario can cease to occur unnoticed.
#pragma once

#include <array>
#include <cstdint>
#include <utility>

namespace shardkeep::simulation {

enum class Event : std::uint8_t {
  SharedDisk,
  PrivateDisks,
  CachingMount,
  Bucket,
  TwoCopies,
  Manager,
  Restart,
  OtherJob,
  Reader,
  ClockError,
  Operation,
  Failure,
  LostReply,
  Outage,
  Delay,
  Pause,
  Stall,
  Interrupt,
  KilledRank,
  KilledJob,
  PowerCut,
  DroppedName,
  ReorderedName,
  TornFile,
  StaleListing,
  CachedMiss,
  StaleHandle,
  LateRequest,
  LostRendezvous,
  LostDisk,
  Acknowledged,
  BackgroundSave,
  FailedCall,
  TimedOut,
  LostRace,
  Overtaken,
  PeerTransfer,
  DamagedTransfer,
  SharedLoad,
  Relayed,
  PrunedStep,
  Rollback,
  AbandonedStep,
  DamagedStep,
  FellBack,
  TightDisk,
  Followed,
  Pinned,
  LateMetric,
  Preempted,
  LoadedAcknowledged,
  LoadedLater,
  LoadedAfterFailure,
};

inline constexpr std::array kEventNames{
    "runs on a shared disk",
    "runs on private disks",
    "runs on a mount with caches",
    "runs on a bucket",
    "runs with two copies",
    "runs with a manager",
    "jobs restarted",
    "second jobs on the path",
    "readers beside a save",
    "jobs with a wrong clock",
    "operations",
    "operations failed",
    "replies lost",
    "outages",
    "operations delayed",
    "operations paused briefly",
    "ranks stalled",
    "ranks interrupted",
    "ranks killed",
    "jobs killed",
    "power cuts",
    "unsynced directory changes dropped",
    "unsynced directory changes reordered",
    "unsynced files torn",
    "stale listings served",
    "cached misses served",
    "stale handles",
    "requests that landed late",
    "rendezvous stores lost",
    "disks lost for good",
    "saves acknowledged",
    "background saves, by rank",
    "calls failed, by rank",
    "calls timed out, by rank",
    "races lost, by rank",
    "readers overtaken, by rank",
    "transfers between peers",
    "transfers damaged",
    "loads that shared their reads, by rank",
    "requests to a host's own store",
    "acknowledged steps found pruned",
    "rollbacks acknowledged",
    "steps found abandoned",
    "steps damaged on purpose",
    "restores that fell back, by rank",
    "runs with no room to spare",
    "steps that an evaluator loaded",
    "steps pinned",
    "metrics attached later",
    "jobs stopped by a preemption",
    "loads of an acknowledged save",
    "loads of a later, unacknowledged save",
    "loads that passed over a failed save",
};
static_assert(kEventNames.size() == static_cast<std::size_t>(Event::LoadedAfterFailure) + 1);

struct Counters {
  std::array<std::int64_t, kEventNames.size()> counts{};

  void count(Event event) { ++counts.at(static_cast<std::size_t>(event)); }
  [[nodiscard]] std::int64_t of(Event event) const {
    return counts.at(static_cast<std::size_t>(event));
  }
};

}  // namespace shardkeep::simulation
