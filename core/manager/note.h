// What a run records beside its steps: rollbacks, damage, pins and late metrics.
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

struct Note {
  enum class Kind : std::uint8_t {
    Rollback,  // the run went back to this step
    Damaged,   // a restore found it damaged, and the run went on without it
    Pinned,
    Metric,
    Deleting,  // some process is about to delete it
  };

  Kind kind = Kind::Pinned;
  std::int64_t step = 0;
  /// The note's id, which orders it among the other notes and the saves.
  std::string id = {};
  /// Step::Record::id of the save that it is about.
  std::string save_id = {};
  /// Of a rollback: the highest step at the time.
  std::int64_t highest_step = 0;
  /// Of a metric. Without a value, it takes the step's metric away.
  Ranking ranking = Ranking::Default;
  std::optional<double> metric = {};

  [[nodiscard]] bool is_about(const Step& other) const {
    return other.number == step && other.record.id == save_id;
  }

  [[nodiscard]] std::string name() const;
  /// Nothing for any other file's name.
  static std::optional<Note> named(std::string_view name);
};

/// Durably. It may be there already.
void write_note(Store& root, const std::string& name);

/// A number as it stands in a note's name or in the index: the shortest text that gives it back.
std::string metric_text(const std::optional<double>& metric);
/// Nothing unless it is a finite number.
std::optional<double> parse_metric(std::string_view text);
/// Nothing unless it is a step's number, with no sign and no zeros in front.
std::optional<std::int64_t> parse_step(std::string_view text);
/// Removes and returns what stands before the next `separator`.
std::string_view take_field(std::string_view& text, char separator);

}  // namespace shardkeep
