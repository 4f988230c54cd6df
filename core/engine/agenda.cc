#include "engine/agenda.h"

#include <algorithm>
#include <map>
#include <set>
#include <utility>

#include "base/crc32.h"
#include "base/error.h"
#include "plan/merge.h"

namespace shardkeep {
namespace {

Duty duty_for(const Manifest& manifest, int array, const LocalArray& source, int rank) {
  Duty duty;
  for (int shard = 0; shard < std::ssize(source.shards); ++shard) {
    const Box& box = source.shards[shard].box;
    const std::vector<int> pieces = manifest.layout_of(array).pieces.within(box);
    if (pieces.empty()) continue;
    const bool is_first =
        std::ranges::find(source.shards, box, &View::box) - source.shards.begin() == shard;
    for (const int piece : pieces) {
      const Stream stream = manifest.stream_of({array, piece});
      if (stream.rank != rank || !is_first) continue;
      if (!box.contains(manifest.box_of({array, piece}))) {
        fail("the plan has this rank write what it does not hold");
      }
      duty.writes.push_back({{array, piece}, stream.lane, shard});
    }
    const PieceId id{array, pieces.front()};
    if (!manifest.arrays[array].is_value &&
        (manifest.holders_of(id).size() > 1 ||
         std::ranges::count(source.shards, box, &View::box) > 1)) {
      duty.comparisons.push_back({id, shard, box});
    }
  }
  std::ranges::sort(duty.writes, {}, &Duty::Write::id);
  return duty;
}

/// Makes those comparisons that a sample settles, and takes them off the duty.
void sample_on_device(Stager& stager, int number, const DType& dtype, Duty& duty,
                      std::vector<Replica>& replicas) {
  std::erase_if(duty.comparisons, [&](const Duty::Comparison& one) {
    const std::int64_t bytes = one.box.elements() * dtype.size;
    if (bytes <= limits::kSmallBytes) return false;
    const std::string sample = stager.sample(number, one.shard, sample_starts(bytes, dtype.size),
                                             limits::kSampleWindowBytes / dtype.size);
    replicas.push_back({one.id, crc32(bytes_of(sample))});
    return true;
  });
}

}  // namespace

Agenda::Agenda(const Manifest& manifest, const State& state, Stager* stager,
               const Fingerprints& compared, const AgendaOptions& options)
    : options_(options) {
  const std::vector<int> sources = find_sources(state, manifest, options.rank);
  for (int array = 0; array < std::ssize(sources); ++array) {
    const int source = sources[array];
    if (source == kNone) continue;
    const LocalArray& local = state.arrays[source];
    Duty duty = duty_for(manifest, array, local, options.rank);
    if (local.has_equal_replicas && !options.compare_in_full) duty.comparisons.clear();
    if (const auto& known = compared[source]; known && duty.comparisons.size() == 1) {
      replicas.push_back({duty.comparisons.front().id, known->crc});
      duty.comparisons.clear();
    }
    const bool is_sliceable = local.is_sliceable && local.staged_bytes > 0 && stager != nullptr;
    if (is_sliceable && !options.compare_in_full) {
      sample_on_device(*stager, source, *local.dtype, duty, replicas);
    }
    if (is_sliceable && (local.staged_bytes > options.wave_bytes || local.shards.size() > 1)) {
      add_piecewise(manifest, array, source, local, duty);
    } else {
      add(Portion::whole(source, local), std::move(duty));
    }
  }
}

void Agenda::add(Portion portion, Duty duty) {
  if (duty.writes.empty() && duty.comparisons.empty()) return;
  portions.push_back(std::move(portion));
  duties.push_back(std::move(duty));
}

void Agenda::drop_idle() {
  std::vector<Portion> all = std::exchange(portions, {});
  std::vector<Duty> their_duties = std::exchange(duties, {});
  for (std::size_t i = 0; i < all.size(); ++i) add(std::move(all[i]), std::move(their_duties[i]));
}

/// For an array that is too large to be staged whole, or has shards that may not be needed.
void Agenda::add_piecewise(const Manifest& manifest, int array, int number,
                           const LocalArray& source, const Duty& duty) {
  const Pieces& pieces = manifest.layout_of(array).pieces;
  std::set<std::pair<int, int>> held;
  for (int shard = 0; shard < std::ssize(source.shards); ++shard) {
    for (const int piece : pieces.within(source.shards[shard].box)) held.emplace(piece, shard);
  }
  for (const auto& one : held) {
    const int piece = one.first;
    const int shard = one.second;
    Duty part = duty;
    std::erase_if(part.writes, [&](const Duty::Write& write) {
      return write.shard != shard || write.id.piece != piece;
    });
    std::erase_if(part.comparisons,
                  [&](const Duty::Comparison& one) { return one.shard != shard; });
    add(Portion::slice(number, source, shard, pieces[piece]), std::move(part));
  }
}

void Agenda::run(Stager* stager, std::size_t tasks, const Task& task, const Poll& poll) {
  std::vector<std::vector<Fingerprint>> prints(duties.size());
  const auto start = [&](const Waves::Wave& wave) {
    const auto work = [&](const Workers::Context& context) {
      if (context.task < tasks) {
        task(wave, context.task, *context.cancelled);
        return;
      }
      const std::size_t duty = wave.begin + context.task - tasks;
      for (const auto& [id, shard, box] : duties[duty].comparisons) {
        prints[duty].push_back(fingerprint(view(duty, shard), box, options_.compare_in_full));
      }
    };
    return std::make_unique<Workers>(std::max(usable_threads(), static_cast<int>(tasks)),
                                     tasks + wave.end - wave.begin, work);
  };
  Waves(portions, stager, options_.wave_bytes).run(start, poll);
  add_replicas(prints);
}

/// `prints` has one for each comparison of each duty.
void Agenda::add_replicas(const std::vector<std::vector<Fingerprint>>& prints) {
  std::map<std::pair<PieceId, int>, Fingerprint> by_shard;
  for (std::size_t duty = 0; duty < prints.size(); ++duty) {
    for (std::size_t i = 0; i < prints[duty].size(); ++i) {
      const Duty::Comparison& one = duties[duty].comparisons[i];
      Fingerprint& so_far = by_shard[{one.id, one.shard}];
      so_far = join(so_far, prints[duty][i]);
    }
  }
  for (const auto& [shard, print] : by_shard) replicas.push_back({shard.first, print.crc});
}

}  // namespace shardkeep
