#include "manager/step_choice.h"

#include <algorithm>

#include "base/advice.h"
#include "directory/contents.h"
#include "directory/leaders.h"
#include "directory/store_scope.h"
#include "formats/foreign_run.h"
#include "manager/run_root.h"
#include "manager/step_directory.h"

namespace shardkeep {
namespace {

/// "[..., 7, 8, 9]", of the highest few.
std::string last_steps(const std::vector<std::int64_t>& numbers) {
  std::string text = numbers.size() > limits::kItemsInMessage ? "..." : "";
  for (std::size_t i = numbers.size() - std::min(numbers.size(), limits::kItemsInMessage);
       i < numbers.size(); ++i) {
    text += concat(text.empty() ? "" : ", ", numbers[i]);
  }
  return text.empty() ? "none" : "[" + text + "]";
}

std::vector<std::int64_t> best_steps(const History& history, const std::string& root) {
  std::vector<std::int64_t> numbers = history.best_first();
  if (numbers.empty()) {
    fail(ErrorCode::Usage, "no step in ", root, " has a metric, so none is the best",
         advice(Advice::RecordMetric));
  }
  if (history.ranking == Ranking::Unrecorded) {
    fail(ErrorCode::Usage, "the run in ", root,
         " does not record whether its metric is best when lowest or highest",
         advice(Advice::AskManagerForBest));
  }
  return numbers;
}

/// Collective. The style of the steps in `root`, if any host sees some.
std::optional<StepStyle> agree_on_style(Session& session, Store& root) {
  const StoreScope scope(session, root);
  session.enter("finding the steps");
  std::optional<StepStyle> own;
  if (Leadership::elect(session, root).is_leader) {
    own = step_style_in(root, list_if_directory(root).others);
  }
  return session.reduce(own,
                        [](const auto& first, const auto& next) { return first ? first : next; });
}

}  // namespace

std::vector<std::int64_t> candidate_steps(const History& history, const StepChoice& choice,
                                          const std::string& root) {
  const std::vector<std::int64_t> listed = history.listed();
  std::vector<std::int64_t> live = history.newest_first();
  if (choice.kind == StepChoice::Kind::Numbered) {
    if (history.find(choice.number) == nullptr) {
      fail({.code = ErrorCode::NoCheckpoint, .path = root}, "there is no step ", choice.number,
           " in ", root, ", which has ", last_steps(listed));
    }
    std::erase_if(live, [&](std::int64_t number) { return number >= choice.number; });
    live.insert(live.begin(), choice.number);
    return live;
  }
  if (listed.empty()) return {};
  if (choice.kind == StepChoice::Kind::Best) return best_steps(history, root);
  if (live.empty()) {
    fail(ErrorCode::Usage, "all steps in ", root, " were abandoned when the run went back; it has ",
         last_steps(listed), advice(Advice::ChooseStep));
  }
  return live;
}

std::optional<StepStyle> step_style_in(Store& root, const std::vector<std::string>& names) {
  const auto has_steps = [&](StepStyle style) {
    return std::ranges::any_of(
        names, [&](const std::string& name) { return step_number(style, name).has_value(); });
  };
  // Orbax, like torch_xla, names a step by its bare number.
  if (has_steps(StepStyle::Native) || !find_foreign_run(root, names, StepSearch::Any).steps.empty())
    return StepStyle::Native;
  return has_steps(StepStyle::Xla) ? std::optional(StepStyle::Xla) : std::nullopt;
}

std::string find_step_directory(Session& session, Store& root, const StepChoice& choice) {
  const std::optional<StepStyle> style = agree_on_style(session, root);
  if (!style) {
    // A path that holds something else, such as one checkpoint, must not pass for an empty one.
    const bool is_occupied = session.broadcast([&] {
      const Listing listing = list_if_directory(root);
      const ForeignRun foreign = find_foreign_run(root, listing.others, StepSearch::Any);
      if (!foreign.why_none.empty()) fail(foreign.code, foreign.why_none);
      return !listing.manifest_ids.empty() || !listing.dcp_indexes.empty() ||
             !listing.others.empty();
    });
    throw Error(concat("a step can be chosen only at the root of a run, but ", root.path_of(""),
                       " holds no steps", advice(Advice::LeaveStepOut)),
                is_occupied ? ErrorCode::Usage : ErrorCode::NoCheckpoint);
  }
  RunRoot run(*style, {});
  run.scan(session, root, {.focus = choice.focus()});
  const std::vector<std::int64_t> steps = candidate_steps(run.history(), choice, root.path_of(""));
  if (steps.empty()) {
    throw Error(
        "the folder holds no step that a Manager has finished saving; pass the very path of "
        "a checkpoint",
        ErrorCode::NoCheckpoint);
  }
  return directory_of(*style, *run.history().find(steps.front()));
}

}  // namespace shardkeep
