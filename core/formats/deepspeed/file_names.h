// The names in DeepSpeed's checkpoints, and the search for them. R is a data-parallel rank.
//
//   latest, latest_universal                            name the directory of a step
//   STEP/mp_rank_00_model_states.pt                     the model file of stages 0 to 2
//   STEP/zero_pp_rank_R_mp_rank_00_model_states.pt      the model files of stage 3
//   STEP/[bf16_]zero_pp_rank_R_mp_rank_00_optim_states.pt   the optimizer files
//   STEP/zero/optimizer_state.pt                        universal: the optimizer's groups
//   STEP/zero/PARAMETER/{fp32,exp_avg,...}.pt           universal: one whole tensor each
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "formats/format_table.h"

namespace shardkeep {

/// The name of a file that each rank has one of: the text before and after the rank.
struct RankedName {
  std::string_view prefix;
  std::string_view suffix;

  [[nodiscard]] std::string of(std::int64_t rank) const { return concat(prefix, rank, suffix); }
  /// The rank, if `name` is of this kind.
  [[nodiscard]] std::optional<std::int64_t> rank_in(std::string_view name) const;
};

inline constexpr const char* kModelFileName = "mp_rank_00_model_states.pt";
inline constexpr RankedName kZero3ModelFiles{"zero_pp_rank_", "_mp_rank_00_model_states.pt"};
inline constexpr RankedName kOptimizerFiles{"zero_pp_rank_", "_mp_rank_00_optim_states.pt"};
inline constexpr RankedName kBf16OptimizerFiles{"bf16_zero_pp_rank_", kOptimizerFiles.suffix};
inline constexpr const char* kUniversalDirectory = "zero";
inline constexpr const char* kUniversalGroupsName = "zero/optimizer_state.pt";

/// The message that refuses a variant of DeepSpeed, such as "tensor parallelism".
std::string refuse_deepspeed_with(std::string_view variant);

// The functions of the FormatRow.
std::optional<Discovery> discover_deepspeed(Store& store, const Listing& listing);
ForeignRun find_deepspeed_steps(Store& root, const std::vector<std::string>& names,
                                StepSearch search);
bool is_deepspeed_directory(const std::vector<std::string>& names);

}  // namespace shardkeep
