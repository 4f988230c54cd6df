#include "engine/write_data.h"

#include <algorithm>
#include <span>

#include "base/error.h"
#include "format/file_names.h"
#include "plan/merge.h"

namespace shardkeep {
namespace {

/// What this rank does with one of its arrays.
struct Duty {
  struct Write {
    PieceId id;
    int lane;
    const View* shard;
  };
  std::vector<Write> writes;
  std::vector<std::pair<PieceId, const View*>> comparisons;
};

const View& shard_with(const LocalArray& array, const Box& box) {
  const auto found = std::ranges::find_if(
      array.shards, [&](const View& shard) { return shard.box.contains(box); });
  if (found == array.shards.end()) fail("the plan has this rank write what it does not hold");
  return *found;
}

Duty duty_for(const Manifest& manifest, int array, const LocalArray& source, int rank) {
  Duty duty;
  const std::vector<Box>& pieces = manifest.layout_of(array).pieces;
  for (PieceId id{array, 0}; id.piece < std::ssize(pieces); ++id.piece) {
    const Stream stream = manifest.stream_of(id);
    if (stream.rank == rank) {
      duty.writes.push_back({id, stream.lane, &shard_with(source, pieces[id.piece])});
    }
  }
  for (const View& shard : source.shards) {
    if (shard.box.empty() || manifest.arrays[array].is_value) continue;
    const auto first = std::ranges::lower_bound(pieces, shard.box.offsets, {}, &Box::offsets);
    const PieceId id{array, static_cast<int>(first - pieces.begin())};
    if (manifest.holders_of(id).size() > 1 ||
        std::ranges::count(source.shards, shard.box, &View::box) > 1) {
      duty.comparisons.emplace_back(id, &shard);
    }
  }
  return duty;
}

void write_lane(DataFileWriter& writer, int lane, std::span<const Duty> duties,
                const std::atomic<bool>& cancelled) {
  for (const Duty& duty : duties) {
    for (const Duty::Write& write : duty.writes) {
      if (write.lane == lane && !cancelled) writer.add(write.id, *write.shard, cancelled);
    }
  }
}

std::vector<int> files_of(const Manifest& manifest, int rank) {
  std::vector<int> numbers;
  for (int number = 0; number < std::ssize(manifest.files); ++number) {
    if (manifest.files[number].stream.rank == rank) numbers.push_back(number);
  }
  return numbers;
}

}  // namespace

WriteReport write_data(Store& store, const Manifest& manifest, State& state, Stager* stager,
                       const std::vector<std::optional<Fingerprint>>& compared,
                       const WriteOptions& options, const Poll& poll) {
  WriteReport report;
  std::vector<Duty> duties;
  std::vector<int> numbers;
  const std::vector<int> sources = find_sources(state, manifest, options.rank);
  for (int array = 0; array < std::ssize(sources); ++array) {
    const int source = sources[array];
    if (source == kNone) continue;
    Duty duty = duty_for(manifest, array, state.arrays[source], options.rank);
    if (const auto& known = compared[source]; known && duty.comparisons.size() == 1) {
      report.replicas.push_back({duty.comparisons.front().first, known->crc});
      duty.comparisons.clear();
    }
    if (duty.writes.empty() && duty.comparisons.empty()) continue;
    duties.push_back(std::move(duty));
    numbers.push_back(source);
  }

  const std::vector<int> files = files_of(manifest, options.rank);
  if (!files.empty()) store.make_directory(data_directory(manifest.id));
  std::vector<std::unique_ptr<DataFileWriter>> writers(files.size());
  report.files.resize(files.size());
  std::vector<std::vector<Replica>> replicas(duties.size());

  const auto write_file_part = [&](std::size_t i, const Waves::Wave& wave,
                                   const std::atomic<bool>& cancelled) {
    if (!writers[i]) writers[i] = std::make_unique<DataFileWriter>(store, manifest, files[i]);
    write_lane(*writers[i], manifest.files[files[i]].stream.lane,
               std::span(duties).subspan(wave.begin, wave.end - wave.begin), cancelled);
    if (wave.end == duties.size() && !cancelled) report.files[i] = writers[i]->finish();
  };
  const auto compare = [&](std::size_t duty) {
    for (const auto& [id, shard] : duties[duty].comparisons) {
      replicas[duty].push_back({id, fingerprint(*shard, options.compare_in_full).crc});
    }
  };
  Waves(state.arrays, numbers, stager, options.wave_bytes)
      .run(
          [&](const Waves::Wave& wave) {
            return std::make_unique<Workers>(
                std::max(usable_threads(), static_cast<int>(files.size())),
                files.size() + wave.end - wave.begin, [&](const Workers::Context& context) {
                  if (context.task < files.size()) {
                    write_file_part(context.task, wave, *context.cancelled);
                  } else {
                    compare(wave.begin + context.task - files.size());
                  }
                });
          },
          poll);
  for (const auto& some : replicas) std::ranges::copy(some, std::back_inserter(report.replicas));
  return report;
}

void discard_data(Store& store, const Manifest& manifest, int rank) {
  for (const int number : files_of(manifest, rank)) {
    store.remove(data_file_name(manifest.id, number));
  }
  store.remove_directory(data_directory(manifest.id));
}

}  // namespace shardkeep
