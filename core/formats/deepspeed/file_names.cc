// Finds DeepSpeed's files and steps, and refuses the variants that their names show.
#include "formats/deepspeed/file_names.h"

#include <algorithm>

#include "base/contains.h"
#include "base/poll.h"
#include "formats/foreign_run.h"

namespace shardkeep {
namespace {

using Names = std::vector<std::string>;

constexpr std::string_view kStepPrefix = "global_step";

bool is_states_file(const std::string& name) {
  return !name.starts_with('.') &&
         (name.ends_with("model_states.pt") || name.ends_with("_optim_states.pt"));
}

bool is_readable_file(const std::string& name) {
  return name == kModelFileName || kZero3ModelFiles.rank_in(name) ||
         kOptimizerFiles.rank_in(name) || kBf16OptimizerFiles.rank_in(name);
}

/// The variant that these names show and that shardkeep cannot read, or "".
std::string_view unsupported_variant(const Names& names) {
  const auto has = [&](std::string_view part) {
    return std::ranges::any_of(names, [&](const std::string& name) {
      return is_states_file(name) && !is_readable_file(name) &&
             name.find(part) != std::string::npos;
    });
  };
  if (has("expert_") || has("expp_rank_")) return "expert parallelism (MoE)";
  if (has("layer_")) return "pipeline parallelism";
  if (has("mp_rank_")) return "tensor parallelism";
  return contains(names, "offloaded_tensors") ? "an optimizer that is offloaded to NVMe" : "";
}

/// The files of a universal checkpoint below zero/. `prefix` leads to the step's directory.
Names list_universal_files(Store& store, const std::string& prefix) {
  const std::string top = concat(prefix, kUniversalDirectory);
  const Names parameters = names_in(store, top);
  std::vector<Names> contents(parameters.size());
  for_each_request(store, parameters.size(), [&](std::size_t i) {
    PollScope::poll();
    contents[i] = names_in(store, concat(top, "/", parameters[i]));
  });
  Names files;
  if (open_if_present(store, prefix + kUniversalGroupsName))
    files.push_back(prefix + kUniversalGroupsName);
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    for (const std::string& name : contents[i]) {
      if (name.ends_with(".pt") && !name.starts_with('.'))
        files.push_back(concat(top, "/", parameters[i], "/", name));
    }
  }
  return files;
}

/// Discovers the files of one step, whose directory has these names and is reached by `prefix`.
Discovery discover_step(Store& store, const std::string& prefix, const Names& names) {
  if (const std::string_view variant = unsupported_variant(names); !variant.empty()) {
    return {.why_none = refuse_deepspeed_with(variant), .code = ErrorCode::Unsupported};
  }
  Discovery found{.format = Format::DeepSpeed};
  for (const std::string& name : names) {
    if (is_readable_file(name)) found.files.push_back(prefix + name);
  }
  if (contains(names, kUniversalDirectory)) {
    std::ranges::move(list_universal_files(store, prefix), std::back_inserter(found.files));
  }
  return found;
}

/// The file that names a root's latest step, and the directory in it. Both are "" if there is none.
/// Training goes on after a conversion, so latest_universal counts only if nothing else is there.
std::pair<std::string, std::string> find_latest(Store& root, const Names& names) {
  const std::string ordinary = read_pointer(root, names, "latest");
  const std::string universal = read_pointer(root, names, "latest_universal");
  if (!universal.empty() && !contains(names, ordinary)) return {"latest_universal", universal};
  return {ordinary.empty() ? "" : "latest", ordinary};
}

}  // namespace

std::optional<std::int64_t> RankedName::rank_in(std::string_view name) const {
  return number_between(name, prefix, suffix);
}

std::string refuse_deepspeed_with(std::string_view variant) {
  return concat("it is a checkpoint of DeepSpeed with ", variant,
                ", which shardkeep cannot put together; load it in the job that saved it, and "
                "save the model from there");
}

bool is_deepspeed_directory(const Names& names) {
  return std::ranges::any_of(names, [](const std::string& name) {
    return is_states_file(name) && name.find("mp_rank_") != std::string::npos;
  });
}

std::optional<Discovery> discover_deepspeed(Store& store, const Listing& listing) {
  const Names& names = listing.others;
  const bool is_universal = contains(names, kUniversalDirectory) &&
                            open_if_present(store, kUniversalGroupsName) != nullptr;
  if (is_deepspeed_directory(names) || is_universal) return discover_step(store, "", names);

  // The latest step may have a tag of the user's own. The root then stands for that one directory.
  const auto [pointer, tag] = find_latest(store, names);
  if (tag.empty() || number_between(tag, kStepPrefix)) return std::nullopt;
  const Names within = contains(names, tag) ? names_in(store, tag) : Names{};
  if (is_deepspeed_directory(within)) return discover_step(store, tag + "/", within);
  return std::nullopt;
}

ForeignRun find_deepspeed_steps(Store& root, const Names& names, StepSearch /*search*/) {
  const auto is_step = [](const std::string& name) {
    return number_between(name, kStepPrefix).has_value();
  };
  if (std::ranges::none_of(names, is_step) && !contains(names, "zero_to_fp32.py")) return {};
  const auto [pointer, tag] = find_latest(root, names);
  if (tag.empty()) {
    // Nothing tells which saves have finished, but one that has not fails when it is opened.
    ForeignRun run = numbered_steps(names, kStepPrefix, std::nullopt, pointer);
    const bool is_deepspeeds =
        !run.steps.empty() && is_deepspeed_directory(names_in(root, run.steps.front().directory));
    return is_deepspeeds ? run : ForeignRun{};
  }
  if (!contains(names, tag)) {
    return {.why_none = concat("it is a run of DeepSpeed whose file ", pointer, " names ", tag,
                               ", which is not there; pass the directory of another step"),
            .code = ErrorCode::FileLost};
  }
  if (const auto latest = number_between(tag, kStepPrefix))
    return numbered_steps(names, kStepPrefix, latest, pointer);
  if (const auto converted = number_between(tag, kStepPrefix, "_universal"))
    return {.steps = {{*converted, tag}}};
  return {.why_none = concat("it is a run of DeepSpeed whose latest save has the tag ", tag,
                             ", and so no number; load ", root.path_of(tag), " as one checkpoint"),
          .code = ErrorCode::Usage};
}

}  // namespace shardkeep
