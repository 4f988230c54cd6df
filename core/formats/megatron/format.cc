// The row of Megatron-Core's torch_dist. It is a checkpoint of stock DCP, and is read as one.
// common_state.h then adds what Megatron keeps besides.
#include <algorithm>

#include "base/contains.h"
#include "formats/dcp/index_reader.h"
#include "formats/foreign_run.h"
#include "formats/megatron/common_state.h"

namespace shardkeep {
namespace {

using Names = std::vector<std::string>;

bool is_legacy_rank_directory(const std::string& name) {
  return name.starts_with("mp_rank_") && name.find('.') == std::string::npos;
}

/// A directory without DCP's index is never one that can be read, so this only says why.
std::optional<Discovery> explain_other_megatron(Store& store, const Listing& listing) {
  const std::string backend = read_megatron_backend(store, listing);
  const bool is_legacy = std::ranges::any_of(listing.others, is_legacy_rank_directory);
  if (backend == kTorchDistBackend) {
    return Discovery{.why_none = "it is a checkpoint of Megatron that lacks its file .metadata",
                     .code = ErrorCode::FileLost};
  }
  if (backend.empty() && !is_legacy) return std::nullopt;
  return Discovery{
      .why_none = concat("it is a checkpoint of Megatron in the format ",
                         in_quotes(is_legacy ? "torch" : backend), ", and shardkeep reads only '",
                         kTorchDistBackend, "'; convert it with Megatron's --ckpt-convert-format"),
      .code = ErrorCode::Unsupported};
}

ForeignRun find_megatron_steps(Store& root, const Names& names, StepSearch /*search*/) {
  const std::string tracked = read_pointer(root, names, kTrackerName);
  // Megatron takes converted weights, which it calls a release, for iteration 0.
  if (tracked == "release" && contains(names, tracked)) return {.steps = {{0, tracked}}};
  const auto latest = number_between(tracked, "");
  ForeignRun run = latest ? numbered_steps(names, "iter_", latest, kTrackerName) : ForeignRun{};
  if (!tracked.empty() && run.steps.empty() && run.why_none.empty()) {
    return {.why_none = concat("it is a run of Megatron or verl whose file ", kTrackerName,
                               " names the step ", tracked, ", which is not there"),
            .code = ErrorCode::FileLost};
  }
  return run;
}

}  // namespace

constexpr FormatRow kMegatronFormat{
    .format = Format::Megatron,
    .traits = stock_dcp_traits("megatron"),
    .discover = explain_other_megatron,
    .find_steps = find_megatron_steps,
    .recognises_directory =
        [](const Names& names) { return std::ranges::any_of(names, is_legacy_rank_directory); },
};

}  // namespace shardkeep
