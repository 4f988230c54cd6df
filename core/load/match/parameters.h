// Pairs the parameters of a live optimizer with those of a saved one, so that each gets its own
// moments back. Pure.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "load/match/saved_optimizer.h"

namespace shardkeep {

/// What a weight was called before a conversion renamed it. Its moments are still under that name,
/// so the conversion stores it in the weight's note.
struct FormerName {
  std::string dotted;
  /// The end of `dotted` that was the weight's key in its container.
  std::string key;

  /// "formerly N DOTTED", where the key begins at character N.
  [[nodiscard]] std::string to_note() const;
  /// Nothing for a note of another kind.
  static std::optional<FormerName> in_note(std::string_view note);
};

/// A layout map makes new entries in an optimizer's "state", which no saved group lists. The note
/// on such an entry has the listed keys that it was made from: "moments of " and a list in JSON.
std::string note_of_listed_keys(const std::vector<std::string>& keys);
/// Nothing for a note of another kind.
std::optional<std::vector<std::string>> listed_keys_in_note(std::string_view note);

/// A place at which the state that is being loaded has a parameter. Tied weights have several.
struct ParameterPlace {
  /// The dotted name of its module in the state.
  std::string module;
  /// Its name within that module.
  std::string name;
  /// Its node in the state, or kNone.
  int target = kNone;
  /// The saved tensor that fills that node, or kNone.
  int saved = kNone;
};

/// A parameter of the optimizer that is being loaded.
struct LiveParameter {
  /// Empty if the state has the optimizer, but not this weight.
  std::vector<ParameterPlace> places;
  /// What the optimizer itself calls it. May be empty.
  std::string own_name;
  int group = 0;

  [[nodiscard]] bool has_name() const { return !places.empty() || !own_name.empty(); }
};

/// Where the saved optimizer has a parameter. Both fields are kNone if it lacks the parameter.
struct ParameterPair {
  /// Its position in SavedOptimizer::listed, or kNone.
  int listed = kNone;
  /// The saved node of its entry in "state". kNone if it had no moments.
  int entry = kNone;
};

/// For each live parameter, where the saved optimizer has it. Throws a Mismatch wherever a
/// parameter might get another's moments: if a name is ambiguous, or a position is in doubt.
std::vector<ParameterPair> pair_parameters(const SavedOptimizer& saved,
                                           const std::vector<LiveParameter>& live);

}  // namespace shardkeep
