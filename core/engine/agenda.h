// What one rank has to write and to compare in a save, and where that lies.
#pragma once

#include <atomic>
#include <functional>
#include <optional>
#include <vector>

#include "engine/replicas.h"
#include "engine/staging.h"

namespace shardkeep {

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
    Box box;
  };
  std::vector<Write> writes;
  std::vector<Comparison> comparisons;
};

struct AgendaOptions {
  int rank = 0;
  bool compare_in_full = false;
  std::int64_t wave_bytes = 0;
};

/// Portions in the order in which they are written, and the duty for each.
class Agenda {
 public:
  /// Is given the wave, its own number, and Workers::Context::cancelled.
  using Task = std::function<void(const Waves::Wave&, std::size_t, const std::atomic<bool>&)>;

  Agenda() = default;
  /// `compared` is from fingerprint_early(). It samples the replicas that would otherwise have to
  /// leave their device only to be compared.
  Agenda(const Manifest& manifest, const State& state, Stager* stager, const Fingerprints& compared,
         const AgendaOptions& options);

  /// Leaves out a portion with nothing to do.
  void add(Portion portion, Duty duty);
  void drop_idle();

  [[nodiscard]] const View& view(std::size_t portion, int shard) const {
    return portions[portion].views[portions[portion].shard == kNone ? shard : 0];
  }

  /// Stages the portions in waves. For each wave it runs `tasks` tasks, each on a thread of its
  /// own, and makes the comparisons, which end up in `replicas`.
  void run(Stager* stager, std::size_t tasks, const Task& task, const Poll& poll);

  std::vector<Portion> portions;
  std::vector<Duty> duties;
  std::vector<Replica> replicas;

 private:
  void add_piecewise(const Manifest& manifest, int array, int number, const LocalArray& source,
                     const Duty& duty);
  void add_replicas(const std::vector<std::vector<Fingerprint>>& prints);

  AgendaOptions options_;
};

}  // namespace shardkeep
