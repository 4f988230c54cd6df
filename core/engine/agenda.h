// What one rank has to write in a save, and where that lies.
#pragma once

#include <atomic>
#include <functional>
#include <vector>

#include "engine/staging.h"
#include "plan/merge.h"

namespace shardkeep {

/// What this rank does with one of its arrays, or with one portion of it.
struct Duty {
  struct Write {
    PieceId id;
    int lane;
    int shard;
  };
  std::vector<Write> writes;
};

struct AgendaOptions {
  int rank = 0;
  std::int64_t wave_bytes = 0;
};

/// Portions in the order in which they are written, and the duty for each.
class Agenda {
 public:
  /// Is given the wave, its own number, and Workers::Context::cancelled.
  using Task = std::function<void(const Waves::Wave&, std::size_t, const std::atomic<bool>&)>;

  Agenda() = default;
  /// `prints` are those that the plan was made with, and `copies` are the plan's.
  Agenda(const Manifest& manifest, const State& state, const Fingerprints& prints,
         const std::vector<LocalCopy>& copies, const AgendaOptions& options);

  /// Leaves out a portion with nothing to do.
  void add(Portion portion, Duty duty);
  void drop_idle();

  [[nodiscard]] const View& view(std::size_t portion, int shard) const {
    return portions[portion].views[portions[portion].shard == kNone ? shard : 0];
  }

  /// Stages the portions in waves. For each wave it runs `tasks` tasks, each on a thread of its
  /// own.
  void run(Stager* stager, std::size_t tasks, const Task& task, const Poll& poll);

  std::vector<Portion> portions;
  std::vector<Duty> duties;

 private:
  AgendaOptions options_;
};

}  // namespace shardkeep
