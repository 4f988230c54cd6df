#include "engine/step_directory.h"

#include <algorithm>
#include <ranges>

#include "base/error.h"
#include "engine/commit.h"
#include "foreign/xla_marker.h"
#include "format/manifest_json.h"

namespace shardkeep {
namespace {

Step step_of_manifest(const StoredManifest& stored, std::int64_t number) {
  Step step{number, Step::Kind::Foreign};
  std::optional<StepLabel> label;
  // A load will say what is wrong with one that cannot be read, such as a later format.
  succeeds([&] { label = decode_manifest(stored.text).label; });
  if (!label) return step;
  step.kind = label->step == number ? Step::Kind::Managed : Step::Kind::Misplaced;
  step.metric = label->metric;
  step.time = XlaMarker::at(number, time_of_save(stored.id)).time;
  return step;
}

std::optional<Step> inspect_contents(Store& directory, StepStyle style, std::int64_t number) {
  Listing listing;
  try {
    listing = list_checkpoint(directory);
  } catch (const Error& error) {
    if (error.cause() != Cause::NotADirectory) throw;
  }
  if (!listing.exists) return std::nullopt;
  if (style == StepStyle::Xla && std::ranges::count(listing.others, XlaMarker::kName) > 0) {
    const auto bytes = read_file(directory, XlaMarker::kName, limits::kBlockBytes);
    if (const auto marker = XlaMarker::decode(bytes.value_or(""))) {
      const bool is_in_place = marker->step == number;
      return Step{
          number, is_in_place ? Step::Kind::Managed : Step::Kind::Misplaced, {}, marker->time};
    }
  }
  if (const auto stored = find_newest_manifest(directory, listing)) {
    return step_of_manifest(*stored, number);
  }
  if (listing.dcp_indexes.empty()) {
    // Only a manager leaves an empty one, but one with other files alone is somebody else's.
    const bool is_ours =
        !listing.highest_id().empty() || (listing.others.empty() && listing.stock_data.empty());
    return is_ours ? std::optional(Step{number, Step::Kind::Unfinished}) : std::nullopt;
  }
  if (!listing.highest_id().empty()) return Step{number, Step::Kind::Damaged};
  // torch_xla's manager takes one of its own without the marker for unfinished.
  return style == StepStyle::Own ? std::optional(Step{number, Step::Kind::Foreign}) : std::nullopt;
}

}  // namespace

std::string step_name(StepStyle style, std::int64_t number) {
  return concat(style == StepStyle::Own ? "step-" : "", number);
}

std::optional<std::int64_t> step_number(StepStyle style, const std::string& name) {
  const std::string digits = name.substr(name.find('-') + 1);
  if (!is_number(digits) || digits.size() > 18) return std::nullopt;
  const std::int64_t number = std::stoll(digits);
  return step_name(style, number) == name ? std::optional(number) : std::nullopt;
}

std::optional<Step> inspect_step(Store& directory, StepStyle style, std::int64_t number) {
  std::optional<Step> step = inspect_contents(directory, style, number);
  if (!step || step->kind == Step::Kind::Misplaced || !directory.is_link("")) return step;
  return step->is_listed() ? std::optional(Step{number, Step::Kind::Linked}) : std::nullopt;
}

void retract_step(Store& directory, StepStyle style) {
  const Listing listing = list_checkpoint(directory);
  // Frameworks take these two for the commit, and a load misses a manifest that .metadata names.
  if (style == StepStyle::Xla) directory.remove(XlaMarker::kName);
  if (!listing.dcp_indexes.empty()) directory.remove(kDcpIndexName);
  directory.sync("");
  // The newest goes last, so that an earlier save of the step never comes to stand for it.
  for (const std::string& id : std::views::reverse(listing.manifest_ids)) {
    remove_manifest(directory, id);
  }
}

void remove_step_data(Store& directory, StepStyle style) {
  const Listing listing = list_checkpoint(directory);
  if (!listing.manifest_ids.empty()) return;  // another job has just saved here
  for (const std::string& id : listing.data_ids) remove_data_directory(directory, id);
  for (const std::string& id : listing.scratch_ids) directory.remove(scratch_name(id));
  if (style == StepStyle::Xla) {
    for_each_request(directory, listing.stock_data.size(),
                     [&](std::size_t i) { directory.remove(listing.stock_data[i]); });
  }
  directory.remove_directory("");
}

}  // namespace shardkeep
