// What a call does in the cases where shardkeep and stock DCP differ.
#pragma once

namespace shardkeep {

/// Shardkeep's own calls refuse whatever might give a wrong result. The stand-ins for DCP have to
/// run the programs that stock runs, so they go on in each case below, with a warning if anything
/// may be lost.
struct Policy {
  // In a save:
  /// Whole tensors whose shape or dtype differs between ranks are kept, one for each rank.
  bool keeps_unlike_tensors_per_rank = false;
  /// A sharded tensor may lie within a pickled value, although no other layout can then load it.
  bool allows_pickled_shards = false;
  /// A tensor may be changed before a deferred copy has taken its snapshot.
  bool allows_change_before_snapshot = false;

  // In a load:
  /// The framework converts a tensor to the target's dtype and class, without being asked.
  bool framework_casts = false;
  /// The checkpoint may have keys that no rank asks for.
  bool allows_unexpected_keys = false;
  /// A partial load may match no key at all.
  bool allows_empty_load = false;
  /// A saved value may take the place of a tensor, or of a container that holds none.
  bool lets_values_replace_entries = false;
  /// An empty container of the state needs no counterpart in the checkpoint.
  bool ignores_empty_containers = false;
  /// Whatever the fields above allow a load only with a warning is an error after all.
  bool refuses_doubtful_loads = false;

  /// Returns the policy of shardkeep's own calls, with every field false.
  static constexpr Policy native() { return {}; }

  /// Returns the policy of the stand-ins. With `is_strict`, they raise an error wherever they would
  /// warn.
  static constexpr Policy dcp(bool is_strict) {
    return {.keeps_unlike_tensors_per_rank = !is_strict,
            .allows_pickled_shards = !is_strict,
            .allows_change_before_snapshot = !is_strict,
            .framework_casts = true,
            .allows_unexpected_keys = true,
            .allows_empty_load = true,
            .lets_values_replace_entries = true,
            .ignores_empty_containers = true,
            .refuses_doubtful_loads = is_strict};
  }
};

}  // namespace shardkeep
