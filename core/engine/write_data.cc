#include "engine/write_data.h"

#include <algorithm>
#include <map>

#include "base/error.h"
#include "format/file_names.h"
#include "plan/merge.h"

namespace shardkeep {
namespace {

/// What this rank does with one of its arrays, or with one portion of it.
struct Duty {
  struct Write {
    PieceId id;
    int lane;
    int shard;
  };
  /// A shard is known to the other ranks by its first piece.
  struct Comparison {
    PieceId id;
    int shard;
  };
  std::vector<Write> writes;
  std::vector<Comparison> comparisons;
};

int shard_with(const LocalArray& array, const Box& box) {
  const auto found = std::ranges::find_if(
      array.shards, [&](const View& shard) { return shard.box.contains(box); });
  if (found == array.shards.end()) fail("the plan has this rank write what it does not hold");
  return static_cast<int>(found - array.shards.begin());
}

Duty duty_for(const Manifest& manifest, int array, const LocalArray& source, int rank) {
  Duty duty;
  const std::vector<Box>& pieces = manifest.layout_of(array).pieces;
  for (PieceId id{array, 0}; id.piece < std::ssize(pieces); ++id.piece) {
    const Stream stream = manifest.stream_of(id);
    if (stream.rank == rank) {
      duty.writes.push_back({id, stream.lane, shard_with(source, pieces[id.piece])});
    }
  }
  for (int shard = 0; shard < std::ssize(source.shards); ++shard) {
    const Box& box = source.shards[shard].box;
    if (box.empty() || manifest.arrays[array].is_value) continue;
    const auto first = std::ranges::lower_bound(pieces, box.offsets, {}, &Box::offsets);
    const PieceId id{array, static_cast<int>(first - pieces.begin())};
    if (manifest.holders_of(id).size() > 1 ||
        std::ranges::count(source.shards, box, &View::box) > 1) {
      duty.comparisons.push_back({id, shard});
    }
  }
  return duty;
}

/// Portions in the order in which they are written, and the duty for each.
struct Agenda {
  std::vector<Portion> portions;
  std::vector<Duty> duties;

  void add(Portion portion, Duty duty) {
    if (duty.writes.empty() && duty.comparisons.empty()) return;
    portions.push_back(std::move(portion));
    duties.push_back(std::move(duty));
  }

  /// For an array that is too large to be staged whole.
  void add_piecewise(const Manifest& manifest, int array, int number, const LocalArray& source,
                     const Duty& duty) {
    const std::vector<Box>& pieces = manifest.layout_of(array).pieces;
    for (int piece = 0; piece < std::ssize(pieces); ++piece) {
      for (int shard = 0; shard < std::ssize(source.shards); ++shard) {
        if (!source.shards[shard].box.contains(pieces[piece])) continue;
        Duty part = duty;
        std::erase_if(part.writes, [&](const Duty::Write& write) {
          return write.shard != shard || write.id.piece != piece;
        });
        std::erase_if(part.comparisons,
                      [&](const Duty::Comparison& one) { return one.shard != shard; });
        add(Portion::slice(number, source, shard, pieces[piece]), std::move(part));
      }
    }
  }

  [[nodiscard]] const View& view(std::size_t portion, int shard) const {
    return portions[portion].views[portions[portion].shard == kNone ? shard : 0];
  }

  [[nodiscard]] std::vector<PieceId> pieces_in(int lane) const {
    std::vector<PieceId> pieces;
    for (const Duty& duty : duties) {
      for (const Duty::Write& write : duty.writes) {
        if (write.lane == lane) pieces.push_back(write.id);
      }
    }
    return pieces;
  }

  void write_lane(DataFileWriter& writer, int lane, const Waves::Wave& wave,
                  const std::atomic<bool>& cancelled) const {
    for (std::size_t i = wave.begin; i < wave.end; ++i) {
      for (const Duty::Write& write : duties[i].writes) {
        if (write.lane == lane && !cancelled) writer.add(write.id, view(i, write.shard), cancelled);
      }
    }
  }
};

/// `prints` has one for each comparison of each duty.
void add_replicas(const Agenda& agenda, const std::vector<std::vector<Fingerprint>>& prints,
                  std::vector<Replica>& replicas) {
  std::map<std::pair<PieceId, int>, Fingerprint> by_shard;
  for (std::size_t duty = 0; duty < prints.size(); ++duty) {
    for (std::size_t i = 0; i < prints[duty].size(); ++i) {
      const auto [id, shard] = agenda.duties[duty].comparisons[i];
      Fingerprint& so_far = by_shard[{id, shard}];
      so_far = join(so_far, prints[duty][i]);
    }
  }
  for (const auto& [shard, print] : by_shard) replicas.push_back({shard.first, print.crc});
}

std::vector<int> files_of(const Manifest& manifest, int rank) {
  std::vector<int> numbers;
  for (int number = 0; number < std::ssize(manifest.files); ++number) {
    if (manifest.files[number].stream.rank == rank) numbers.push_back(number);
  }
  return numbers;
}

}  // namespace

WriteReport write_data(Store& store, const Manifest& manifest, const State& state, Stager* stager,
                       const std::vector<std::optional<Fingerprint>>& compared,
                       const WriteOptions& options, const Poll& poll) {
  WriteReport report;
  Agenda agenda;
  const std::vector<int> sources = find_sources(state, manifest, options.rank);
  for (int array = 0; array < std::ssize(sources); ++array) {
    const int source = sources[array];
    if (source == kNone) continue;
    const LocalArray& local = state.arrays[source];
    Duty duty = duty_for(manifest, array, local, options.rank);
    if (const auto& known = compared[source]; known && duty.comparisons.size() == 1) {
      report.replicas.push_back({duty.comparisons.front().id, known->crc});
      duty.comparisons.clear();
    }
    if (local.is_sliceable && local.staged_bytes > options.wave_bytes) {
      agenda.add_piecewise(manifest, array, source, local, duty);
    } else {
      agenda.add(Portion::whole(source, local), std::move(duty));
    }
  }

  const std::vector<int> files = files_of(manifest, options.rank);
  if (!files.empty()) store.make_directory(data_directory(manifest.id));
  std::vector<std::unique_ptr<DataFileWriter>> writers(files.size());
  report.files.resize(files.size());
  std::vector<std::vector<Fingerprint>> prints(agenda.duties.size());

  const auto write_file_part = [&](std::size_t i, const Waves::Wave& wave,
                                   const std::atomic<bool>& cancelled) {
    const int lane = manifest.files[files[i]].stream.lane;
    if (!writers[i]) {
      FilePlan plan{0, options.upload_bytes / std::ssize(files)};
      if (store.traits().is_remote) plan.bytes = data_file_bytes(manifest, agenda.pieces_in(lane));
      writers[i] = std::make_unique<DataFileWriter>(store, manifest, files[i], plan);
    }
    agenda.write_lane(*writers[i], lane, wave, cancelled);
    if (wave.end == agenda.duties.size() && !cancelled) report.files[i] = writers[i]->finish();
  };
  const auto compare = [&](std::size_t duty) {
    for (const auto& [id, shard] : agenda.duties[duty].comparisons) {
      const Box& whole = state.arrays[agenda.portions[duty].array].shards[shard].box;
      prints[duty].push_back(fingerprint(agenda.view(duty, shard), whole, options.compare_in_full));
    }
  };
  Waves(agenda.portions, stager, options.wave_bytes)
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
  add_replicas(agenda, prints, report.replicas);
  return report;
}

void discard_data(Store& store, const Manifest& manifest, int rank) {
  const std::vector<int> files = files_of(manifest, rank);
  for_each_request(store, files.size(),
                   [&](std::size_t i) { store.remove(data_file_name(manifest.id, files[i])); });
  store.remove_directory(data_directory(manifest.id));
}

}  // namespace shardkeep
