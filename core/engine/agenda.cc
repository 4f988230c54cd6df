#include "engine/agenda.h"

#include <algorithm>
#include <set>
#include <utility>

#include "base/error.h"
#include "plan/sources.h"

namespace shardkeep {
namespace {

/// Of the shards that have this box, the one that belongs to a copy of the array. See LocalCopy.
int shard_for(const LocalArray& source, const Fingerprints::value_type& prints, const Box& box,
              int copy) {
  int first = kNone;
  std::set<std::optional<Fingerprint>> distinct;
  for (int shard = 0; shard < std::ssize(source.shards); ++shard) {
    if (source.shards[shard].box != box) continue;
    if (copy == 0) return shard;
    if (first == kNone) first = shard;
    if (distinct.insert(prints.at(shard)).second && std::ssize(distinct) > copy) return shard;
  }
  return first;
}

Duty duty_for(const Manifest& manifest, int array, const LocalArray& source,
              const Fingerprints::value_type& prints, const LocalCopy& own) {
  Duty duty;
  for (int shard = 0; shard < std::ssize(source.shards); ++shard) {
    const View& view = source.shards[shard];
    if (shard_for(source, prints, view.box, own.copy) != shard) continue;
    for (const int piece : manifest.layout_of(array).pieces.within(view.box)) {
      const Stream stream = manifest.stream_of({array, piece});
      if (stream.rank != own.rank) continue;
      if (!view.box.contains(manifest.box_of({array, piece})) ||
          view.opaque_bytes != manifest.opaque_bytes({array, piece})) {
        fail("the plan has this rank write what it does not hold");
      }
      duty.writes.push_back({{array, piece}, stream.lane, shard});
    }
  }
  std::ranges::sort(duty.writes, {}, &Duty::Write::id);
  return duty;
}

}  // namespace

Agenda::Agenda(const Manifest& manifest, const State& state, const Fingerprints& prints,
               const std::vector<LocalCopy>& copies, const AgendaOptions& options)
    : options_(options) {
  const std::vector<int> sources = find_sources(state, manifest, options.rank).of_stored;
  std::vector<int> own_copies(sources.size());
  for (const auto& [array, rank, copy] : copies) {
    if (rank == options.rank) own_copies.at(array) = copy;
  }
  for (int array = 0; array < std::ssize(sources); ++array) {
    const int source = sources[array];
    if (source == kNone) continue;
    const LocalArray& local = state.arrays[source];
    Duty duty =
        duty_for(manifest, array, local, prints[source], {array, options.rank, own_copies[array]});
    const bool is_sliceable = local.is_sliceable && local.staged_bytes > 0;
    if (is_sliceable && (local.staged_bytes > options.wave_bytes || local.shards.size() > 1)) {
      for (const Duty::Write& write : duty.writes) {
        add(Portion::slice(source, local, write.shard, manifest.box_of(write.id)), {{write}});
      }
    } else {
      add(Portion::whole(source, local), std::move(duty));
    }
  }
}

void Agenda::add(Portion portion, Duty duty) {
  if (duty.writes.empty()) return;
  portions.push_back(std::move(portion));
  duties.push_back(std::move(duty));
}

void Agenda::drop_idle() {
  std::vector<Portion> all = std::exchange(portions, {});
  std::vector<Duty> their_duties = std::exchange(duties, {});
  for (std::size_t i = 0; i < all.size(); ++i) add(std::move(all[i]), std::move(their_duties[i]));
}

void Agenda::run(Stager* stager, std::size_t tasks, const Task& task, const Poll& poll) {
  const auto start = [&](const Waves::Wave& wave) {
    return std::make_unique<Workers>(
        std::max(static_cast<int>(tasks), 1), tasks,
        [&](const Workers::Context& context) { task(wave, context.task, *context.cancelled); });
  };
  Waves(portions, stager, options_.wave_bytes).run(start, poll);
}

}  // namespace shardkeep
