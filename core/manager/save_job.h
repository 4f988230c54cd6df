// The seam between a Manager and the program that has the state: Python, the C++ library, or the
// simulation.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "save/save.h"

namespace shardkeep {

/// How a save ended.
struct SaveOutcome {
  std::optional<Error> failure = {};
  /// The save's id, its totals and its warnings are set only if there was no failure.
  std::string id = {};
  Totals totals = {};
  std::vector<std::string> warnings = {};
};

/// The caller's part of saving one step. The Manager calls the methods in this order, and leaves
/// out those from take_snapshot() on for a save in the foreground.
class SaveJob {
 public:
  struct Planned {
    /// The planned save, which the job owns.
    Save* save = nullptr;
    /// NaN or an infinity means that the step has none. Without any, a step that is saved again
    /// keeps the one that it had.
    std::optional<double> metric = {};
  };

  virtual ~SaveJob() = default;

  /// Collective. Collects the state and plans its save to `directory`, with `stability` among
  /// the SaveOptions.
  virtual Planned plan(const std::shared_ptr<Session>& session,
                       const std::shared_ptr<Store>& directory,
                       const std::optional<Stability>& stability) = 0;

  /// Copies the state, or begins to.
  virtual void take_snapshot() = 0;
  /// Runs `work`, which does not throw, on another thread.
  virtual void launch(std::function<void()> work) = 0;

  // On that thread:

  /// Afterwards nothing reads the state.
  virtual void finish_snapshot() = 0;
  /// Frees the snapshot, and keeps the outcome. Later saves wait for this, so it must take no lock
  /// that the training thread might hold.
  virtual void end(const SaveOutcome& outcome) = 0;
  /// Logs the outcome and tells whoever waits for it. Nothing waits for this.
  virtual void report() = 0;

  /// After a failure: whether the caller has yet to hear of it. From now on it has.
  virtual bool take_unseen_failure() = 0;
};

}  // namespace shardkeep
