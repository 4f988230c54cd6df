// The checkpoints of a long run. It is the same manager as Python's, and each reads the other's
// runs.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "shardkeep/shardkeep.h"

namespace shardkeep {

struct RunOptions {
  enum class Best : std::uint8_t { AsRecorded, Lowest, Highest };

  /// How many of the newest steps to keep. Zero keeps all.
  std::int64_t keep = 0;
  /// Also keep the multiples of this, and so many steps with the best metric.
  std::int64_t keep_every = 0;
  std::int64_t keep_best = 0;
  /// In a run that records no choice, the lowest metric is the best.
  Best best = Best::AsRecorded;
  /// Save only the multiples of this. Zero saves every step.
  std::int64_t every = 0;
  /// Is told of a save that fails in the background, at once and on that save's thread. It must not
  /// throw. Without it, the failure goes to standard error.
  std::function<void(const std::string&)> log_failure = {};
  /// For each save and load.
  Options options = {};
};

struct RestoreOptions {
  /// By default the latest. If the run then saves on from an earlier one, that is a rollback: the
  /// later steps are abandoned, also for every restart.
  std::optional<std::int64_t> step = {};
  /// If a step is damaged, warn and try the one before.
  bool fall_back = false;
  /// Return nothing if nothing in the root looks like a checkpoint, as at the start of a run.
  bool missing_ok = false;
};

/// Saves steps in the background as root/step-N, deletes old ones, and resumes from the latest.
///
/// All ranks construct it together and call its methods alike, except those marked "alone". Each
/// throws CheckpointError on all ranks, or on none.
class SHARDKEEP_API CheckpointManager {
 public:
  explicit CheckpointManager(const std::filesystem::path& root, const RunOptions& options = {},
                             const Rank& rank = {});
  CheckpointManager(const CheckpointManager&) = delete;
  CheckpointManager& operator=(const CheckpointManager&) = delete;
  /// Waits for a pending save. Call wait() first, to learn whether that succeeded.
  ~CheckpointManager();

  /// Call it at every step. If the step is due, or with `force`, it returns true once the tensors
  /// are copied. It also throws if the save before has failed.
  bool save(std::int64_t step, const Tensors& tensors, std::optional<double> metric = {},
            bool force = false);
  /// Alone. Returns when the pending save is durable, or throws its failure.
  void wait();

  /// Loads a step as load() does, and returns its number.
  std::optional<std::int64_t> restore(const Tensors& into, const RestoreOptions& options = {});

  /// A pinned step is never deleted or replaced.
  void pin(std::int64_t step);
  void unpin(std::int64_t step);
  void remove(std::int64_t step);
  /// False if this manager has loaded the step, and it has been deleted or replaced since.
  bool set_metric(std::int64_t step, double metric);

  /// Alone, after the pending save. With several ranks they tell what the last call of all saw.
  /// Abandoned and damaged steps are among steps(), but are never the latest or the best.
  std::vector<std::int64_t> steps();
  std::optional<std::int64_t> latest_step();
  std::optional<std::int64_t> best_step();

  /// Alone. What was doubtful but did no harm, since this was last called.
  std::vector<std::string> take_warnings();

 private:
  struct Parts;
  std::unique_ptr<Parts> parts_;
};

}  // namespace shardkeep
