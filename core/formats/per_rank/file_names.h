// The names of per-rank files, and the search for them.
//
//   ITEM_world_size_W_rank_R.pt   verl. Its items are model, optim and extra_state.
//   ITEM_R.pt                     torch-checkpointing
//   ITEM_rank_R.pt, rank_R.pt     and the like, as programs write them by hand
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "formats/format_table.h"

namespace shardkeep {

/// The parts of such a name.
struct RankFileName {
  /// The key that the file's contents get. Empty if they are the whole state.
  std::string item;
  std::int64_t rank = 0;
  /// 0 if the name does not tell.
  std::int64_t world_size = 0;
  /// The name before the rank, with any directory, and after it. The rank has at least `digits`.
  std::string prefix = {};
  std::string suffix = {};
  std::size_t digits = 1;

  /// Nothing if the name has no number in the place of a rank.
  static std::optional<RankFileName> of(const std::string& name);
  /// The name of another rank's file of this item.
  [[nodiscard]] std::string for_rank(std::int64_t other) const;
};

// The functions of the FormatRow.
std::optional<Discovery> discover_rank_files(Store& store, const Listing& listing);
ForeignRun find_verl_steps(Store& root, const std::vector<std::string>& names, StepSearch search);
bool is_verl_directory(const std::vector<std::string>& names);

}  // namespace shardkeep
