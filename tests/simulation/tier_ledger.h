// What the callers of a manager with a local tier were told, and so what a restart owes them.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

namespace shardkeep::simulation {

/// The run is a series of moves: saves and rollbacks. Each tier has a floor, which is the last move
/// that it is known to hold. A restart must resume from that move or a later one.
///
/// Every rank reports the same things. Methods that judge return what is wrong, or "".
class TierLedger {
 public:
  /// A job starts on one of the two sets of hosts. What it saves supersedes the other set's steps.
  void begin_job(int host_set);
  /// `parent` is the version that the job had last restored or begun to save, or 0.
  void begin_save(int version, std::int64_t step, int parent, int hosts_with_each_file);
  void begin_rollback(int job, int version);
  /// The last move is durable in the local tier.
  void acknowledge_save(int version);
  void acknowledge_rollback(int job);
  /// The root is said to have this version.
  void acknowledge_drain(int version);
  void acknowledge_drained_rollback(int job);

  void note_lost_host();
  void note_local_damage();
  /// Whether the local tier has ever been deprived of anything.
  [[nodiscard]] bool has_lost_anything() const { return has_lost_anything_; }
  [[nodiscard]] bool has_rollbacks() const;
  [[nodiscard]] bool owes_anything_in_root() const { return root_floor_.has_value(); }
  /// Whether the local tier has all files of the run's last move, which is a save.
  [[nodiscard]] bool has_latest_locally() const;

  /// `version` is nothing if the elements are not those of one save.
  [[nodiscard]] std::string judge_load(std::int64_t step, std::optional<int> version) const;
  /// Version 0 stands for a fresh start. Without `has_local_tier`, the job has only the root.
  [[nodiscard]] std::string judge_restart(int version, bool has_local_tier) const;
  /// The acknowledged steps that `version` descends from, and its own.
  [[nodiscard]] std::set<std::int64_t> steps_up_to(int version) const;

 private:
  struct Save {
    std::int64_t step = 0;
    int parent = 0;
    int hosts_with_each_file = 1;
    bool is_acknowledged = false;
  };
  struct Move {
    int version = 0;
    /// For a rollback; otherwise it is a save.
    std::optional<int> job = {};
  };

  [[nodiscard]] std::size_t position_of(const Move& move) const;

  std::map<int, Save> saves_;
  std::vector<Move> moves_;
  /// Positions in `moves_`.
  std::optional<std::size_t> root_floor_;
  std::optional<std::size_t> local_floor_;
  int host_set_ = 0;
  bool has_lost_anything_ = false;
};

}  // namespace shardkeep::simulation
