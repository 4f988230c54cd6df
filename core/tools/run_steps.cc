#include "tools/run_steps.h"

#include <algorithm>
#include <limits>

#include "directory/contents.h"
#include "directory/store_scope.h"
#include "formats/discover.h"
#include "formats/native/manifest_json.h"
#include "formats/whole_files.h"
#include "manager/run_writer.h"
#include "manager/step_directory.h"
#include "manager/tiers/tier_marks.h"
#include "store/subdirectory.h"
#include "tools/check_files.h"
#include "tools/joined_store.h"
#include "tools/shared_files.h"

namespace shardkeep {
namespace {

/// Nothing unless shardkeep saved the step, and its manifest can be read.
std::optional<Manifest> manifest_of_step(Store& directory, const Step& step) {
  std::optional<Manifest> manifest;
  if (step.record.manifest_id.empty()) return manifest;
  succeeds([&] {
    manifest = decode_manifest(read_manifest_file(directory, step.record.manifest_id).value_or(""));
  });
  return manifest;
}

/// How the run at `root` names its steps. Throws if it has none.
StepStyle require_run(Store& root) {
  const auto style = step_style_in(root, list_if_directory(root).others);
  if (style) return *style;
  fail(ErrorCode::Usage, root.path_of(""),
       " holds no steps; pass the root of a Manager's run, and the step with --step");
}

/// Throws if the step has files on hosts whose directories are not among those of `joined`.
void require_all_hosts(Store& joined, const History& history, StepStyle style,
                       std::int64_t number) {
  const Step* step = history.find(number);
  if (step == nullptr) return;
  Subdirectory directory(joined, step_name(style, number));
  const auto manifest = manifest_of_step(directory, *step);
  if (manifest && files_present(directory, *manifest).size() < manifest->files.size()) {
    fail(ErrorCode::Usage, "some files of step ", number,
         " are not here; if each host has a directory of its own, ",
         "pass them all, and otherwise pass --all-hosts");
  }
}

/// Calls `edit` for each root that has a directory for the step.
void edit_each_root(const ToolContext& context, const Stores& roots, StepStyle style,
                    std::int64_t step, const std::function<void(RunWriter&, Store&)>& edit) {
  for (Store* root : roots) {
    RunWriter writer({.style = style});
    writer.scan(*context.session, *root, step);
    if (writer.history().find(step) != nullptr || writer.is_unfinished(step)) edit(writer, *root);
  }
}

}  // namespace

RunListing list_run(const ToolContext& context, Store& root) {
  const StoreScope scope(*context.session, root);
  const Listing listing = list_if_directory(root);
  const auto style = listing.has_commit() ? std::nullopt : step_style_in(root, listing.others);
  if (!style) return {};
  // Every step is looked at, as its size is wanted anyway.
  RunRoot run(*style, {.unindexed_steps = std::numeric_limits<std::size_t>::max()});
  run.scan(*context.session, root, {});
  const History& history = run.history();
  // A Trainer's checkpoint is its model, although DeepSpeed's state lies in it as a step.
  const auto is_foreign = [](const Step& step) { return !step.foreign_directory.empty(); };
  if (std::ranges::all_of(history.steps, is_foreign) &&
      !discover_in_directory(root, listing).files.empty()) {
    return {};
  }

  RunListing out;
  out.latest = history.latest();
  for (const Step& step : history.steps)
    out.entries.push_back({.step = step, .directory = directory_of(*style, step)});
  if (const auto best = history.best_first();
      !best.empty() && history.ranking != Ranking::Unrecorded) {
    out.best = best.front();
  }
  out.local_tier_of = find_root_of_local_tier(root, listing.others);
  out.has_local_tier = has_run_mark(listing.others);

  const SharedFiles shared(root);
  std::atomic<std::int64_t> stored_bytes = 0;
  for_each_request(root, out.entries.size(), [&](std::size_t i) {
    PollScope::poll();
    RunListing::Entry& entry = out.entries[i];
    Subdirectory directory(root, entry.directory);
    const Manifest manifest = manifest_of_step(directory, entry.step).value_or(Manifest{});
    for (int file = 0; file < std::ssize(manifest.files); ++file) {
      const std::int64_t size = manifest.files[file].size;
      const std::vector<std::string> steps = shared.steps_with(directory, manifest.file_name(file));
      entry.bytes += size;
      if (!steps.empty()) entry.shared_bytes += size;
      if (steps.empty() || steps.front() == entry.directory) stored_bytes += size;
    }
  });
  out.stored_bytes = stored_bytes;
  return out;
}

std::string choose_step(ToolContext& context, const Stores& roots, const StepChoice& choice) {
  JoinedStore root(roots);
  if (choice.kind == StepChoice::Kind::Unstated) {
    const StoreScope scope(*context.session, root);
    const Listing listing = list_if_directory(root);
    if (listing.has_commit() || !step_style_in(root, listing.others) ||
        !discover_in_directory(root, listing).is_run) {
      return "";
    }
  }
  std::string name = find_step_directory(*context.session, root, choice);
  if (!name.empty() && context.prefer == Prefer::Neither) context.prefer = Prefer::Checkpoint;
  return name;
}

std::vector<std::string> last_steps(ToolContext& context, const Stores& roots, std::int64_t count) {
  std::vector<std::int64_t> steps;
  {
    JoinedStore joined(roots);
    const StoreScope scope(*context.session, joined);
    RunRoot all(require_run(joined), {});
    all.scan(*context.session, joined, {});
    steps = all.history().newest_first();
  }
  if (std::ssize(steps) < count) {
    fail(ErrorCode::NoCheckpoint, "the run has only ", steps.size(), " of the ", count,
         " steps that were asked for; ask for fewer");
  }
  std::vector<std::string> names;
  while (count-- > 0)
    names.push_back(choose_step(context, roots, {StepChoice::Kind::Numbered, steps[count]}));
  return names;
}

void pin_steps(const ToolContext& context, const Stores& roots,
               const std::vector<std::int64_t>& steps, bool is_pinned, bool has_all_hosts) {
  JoinedStore joined(roots);
  const StoreScope scope(*context.session, joined);
  const StepStyle style = require_run(joined);
  RunRoot all(style, {});
  for (const std::int64_t step : steps) {
    all.scan(*context.session, joined, {.focus = step});
    // Throws if the run has no such step.
    candidate_steps(all.history(), {StepChoice::Kind::Numbered, step}, joined.path_of(""));
    if (!is_pinned && !has_all_hosts) require_all_hosts(joined, all.history(), style, step);
  }
  for (const std::int64_t step : steps) {
    edit_each_root(context, roots, style, step, [&](RunWriter& writer, Store& root) {
      if (!writer.is_unfinished(step)) writer.set_pinned(*context.session, root, step, is_pinned);
    });
  }
}

void delete_steps(const ToolContext& context, const Stores& roots,
                  const std::vector<std::int64_t>& steps, bool has_all_hosts) {
  JoinedStore joined(roots);
  const StoreScope scope(*context.session, joined);
  const StepStyle style = require_run(joined);
  RunWriter all({.style = style});
  for (const std::int64_t number : steps) {
    all.scan(*context.session, joined, number);
    all.require_removable(joined, number);
    if (!has_all_hosts) require_all_hosts(joined, all.history(), style, number);
  }
  for (const std::int64_t step : steps) {
    edit_each_root(context, roots, style, step, [&](RunWriter& writer, Store& root) {
      writer.remove(*context.session, root, step);
    });
  }
}

}  // namespace shardkeep
