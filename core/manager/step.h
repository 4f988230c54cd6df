// What is known of one step of a run.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <tuple>

#include "manager/step_style.h"
#include "manifest/manifest.h"

namespace shardkeep {

/// A directory that is named for a step.
struct Step {
  /// What the directory holds. If hosts see different kinds, the later in this list counts.
  enum class Kind : std::uint8_t {
    Unfinished,  // nothing was committed there
    Damaged,     // something was, but it cannot be loaded
    Unmanaged,   // a checkpoint that no manager wrote
    Managed,
    Linked,     // a link to a checkpoint elsewhere
    Misplaced,  // a copy of another step
  };

  std::int64_t number = 0;
  Kind kind = Kind::Unfinished;
  /// When it was saved, in microseconds of Unix time; 0 if nothing tells.
  std::int64_t time = 0;
  std::optional<double> metric = {};
  // These three follow from the whole run, so History sets them.
  bool is_abandoned = false;
  bool is_pinned = false;
  /// Whether notes prove that the run's own saves or deletions left this directory untidy. Without
  /// that proof, the files may be those of a checkpoint that somebody is just copying in.
  bool has_own_leftovers = false;
  /// Which tiers have it. Without a local tier, that is always the root.
  bool is_in_root = true;
  bool is_local = false;
  /// For a step that another stack saved, the name of its directory. Such a step is Unmanaged, and
  /// no manager writes or deletes anything there.
  std::string foreign_directory = {};

  /// The details, which only the ranks that look at the storage need.
  struct Record {
    /// The id that orders it among the run's commits. Empty if shardkeep did not save it.
    std::string id = {};
    /// The id in its manifest's name, which is another only in a copy.
    std::string manifest_id = {};
    /// The highest id of any file in the directory.
    std::string highest_id = {};
    /// In an unfinished step, the ids of the saves that have data there.
    std::vector<std::string> data_ids = {};
    Ranking ranking = Ranking::Unrecorded;
    bool abandons_higher_steps = false;
    /// Whether the directory holds files of an interrupted save.
    bool has_leftovers = false;
    /// Whether the directory has a .metadata, which a save writes once its manifest is durable.
    bool has_dcp_index = true;

    static auto fields(auto& self) {
      return std::tie(self.id, self.manifest_id, self.highest_id, self.data_ids, self.ranking,
                      self.abandons_higher_steps, self.has_leftovers, self.has_dcp_index);
    }
  };
  Record record = {};

  /// Whether the directory is unfinished, or has other files of shardkeep's than those of its save.
  [[nodiscard]] bool is_untidy() const {
    return kind == Kind::Unfinished || (kind == Kind::Managed && record.has_leftovers);
  }
  /// Whether it can be asked for by its number.
  [[nodiscard]] bool is_listed() const {
    return kind != Kind::Unfinished && kind != Kind::Misplaced;
  }
  /// Whether it lies on the line that the run is following.
  [[nodiscard]] bool is_live() const { return is_listed() && !is_abandoned; }
  /// Whether it counts for retention, and may be the best.
  [[nodiscard]] bool is_counted() const { return kind == Kind::Managed && !is_abandoned; }

  /// One word for users, such as "committed" or "abandoned".
  [[nodiscard]] const char* state() const {
    switch (kind) {
      case Kind::Unfinished: return "unfinished";
      case Kind::Damaged: return "damaged";
      case Kind::Misplaced: return "misplaced";
      default: break;
    }
    if (is_abandoned) return "abandoned";
    if (kind == Kind::Linked) return "linked";
    return kind == Kind::Unmanaged ? "unmanaged" : "committed";
  }

  static auto fields(auto& self) {
    return std::tie(self.number, self.kind, self.time, self.metric, self.is_abandoned,
                    self.is_pinned, self.has_own_leftovers, self.is_in_root, self.is_local,
                    self.foreign_directory, self.record);
  }
};

}  // namespace shardkeep
