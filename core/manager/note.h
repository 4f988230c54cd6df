// What a run records beside its steps: rollbacks, damage, pins, late metrics, and work under way.
//
// A note is an empty file in the root, whose name says everything. So one listing reads them all, a
// note is there whole or not at all, and any number of processes may add some without a lock.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "manager/step.h"
#include "store/store.h"

namespace shardkeep {

/// One note, as its name spells it out. docs/format.md lists the names.
struct Note {
  enum class Kind : std::uint8_t {
    Rollback,  // the run went back to this step
    Damaged,   // a restore found it damaged, and the run went on without it
    Pinned,
    Metric,
    Deleted,   // somebody has deleted it from the root, so a local tier's copy no longer counts
    Deleting,  // some process is deleting it
    Saving,    // a manager is saving it
  };

  Kind kind = Kind::Pinned;
  std::int64_t step = 0;
  /// The note's id, which orders it among the other notes and the saves. A Saving note has that of
  /// its save, and a Deleting note the highest id in the step's directory.
  std::string id = {};
  /// Step::Record::id of the save that it is about.
  std::string save_id = {};
  /// The run's highest step at the time. Only a rollback has it.
  std::int64_t highest_step = 0;
  /// Only a Metric note has these two. Without a value, it takes the step's metric away.
  Ranking ranking = Ranking::Default;
  std::optional<double> metric = {};

  /// Whether it tells of work in its own directory, and not of the run's history.
  [[nodiscard]] bool is_about_work() const {
    return kind == Kind::Saving || kind == Kind::Deleting;
  }
  [[nodiscard]] bool is_about(const Step& other) const {
    return other.number == step && other.record.id == save_id;
  }

  [[nodiscard]] std::string name() const;
  /// The note with this name. Nothing for any other file's name.
  static std::optional<Note> named(std::string_view name);
};

/// Creates a note durably, unless it is there already.
void write_note(Store& root, const std::string& name);

/// A number as it stands in a note's name or in the index: the shortest text that gives it back.
std::string metric_text(const std::optional<double>& metric);
/// The finite number that is all of `text`, if there is one.
std::optional<double> parse_metric(std::string_view text);
/// The step's number that is all of `text`, with no sign and no zeros in front, if there is one.
std::optional<std::int64_t> parse_step(std::string_view text);
/// Removes and returns what stands before the next `separator`.
std::string_view take_field(std::string_view& text, char separator);

}  // namespace shardkeep
