#include "manager/history.h"

#include <algorithm>
#include <limits>
#include <ranges>

#include "base/contains.h"

namespace shardkeep {
namespace {

/// Whether a manager saved it, so that its id has a place among those of the run's other commits.
bool is_ordered(const Step& step) {
  return (step.kind == Step::Kind::Managed || step.kind == Step::Kind::Damaged) &&
         !step.record.id.empty();
}

/// Follows the live line backwards in time, from the last commit to the first.
///
/// A rollback says that whatever was committed between the step that it went back to and itself is
/// off the line. That includes earlier rollbacks, so a run can also return to a line that it left.
///
/// Say that a run saves 100, 200 and 300, goes back to 100, and saves 250. The walk meets 250
/// first, which is live. The rollback then bounds the line by step 100's id, which abandons 300 and
/// 200.
void mark_abandoned(std::vector<Step>& steps, const std::vector<Note>& notes_by_id) {
  std::vector<Step*> commits;
  for (Step& step : steps) {
    step.is_abandoned = false;
    if (is_ordered(step)) commits.push_back(&step);
  }
  std::ranges::sort(commits, std::greater{},
                    [](const Step* step) { return std::string_view(step->record.id); });

  // What is earlier on the line has no higher id and no higher number than these.
  std::optional<std::string> id_bound;
  std::int64_t number_bound = std::numeric_limits<std::int64_t>::max();
  auto commit = commits.begin();
  const auto walk_back_to = [&](const std::string& id) {
    for (; commit != commits.end() && (*commit)->record.id > id; ++commit) {
      Step& step = **commit;
      step.is_abandoned = step.number > number_bound || (id_bound && step.record.id > *id_bound);
      if (!step.is_abandoned && step.record.abandons_higher_steps) number_bound = step.number;
    }
  };
  for (const Note& note : std::views::reverse(notes_by_id)) {
    if (note.kind != Note::Kind::Rollback) continue;
    walk_back_to(note.id);
    if (id_bound && note.id > *id_bound) continue;
    number_bound = std::min(number_bound, note.step);
    if (!note.save_id.empty()) id_bound = note.save_id;
    for (Step& step : steps) {  // those that no manager saved can only go by their numbers
      const bool was_there = step.is_listed() && !is_ordered(step) && step.record.id < note.id;
      step.is_abandoned |= was_there && note.step < step.number && step.number <= note.highest_step;
    }
  }
  walk_back_to("");
}

/// Whether the notes account for all that makes the step untidy.
bool are_leftovers_own(const Step& step, const std::vector<Note>& notes) {
  if (!step.is_untidy()) return false;
  const bool is_unfinished = step.kind == Step::Kind::Unfinished;
  // An empty id stands for a directory without any save's files.
  const auto is_accounted_for = [&](const std::string& id) {
    return std::ranges::any_of(notes, [&](const Note& note) {
      if (note.step != step.number) return false;
      if (note.kind == Note::Kind::Saving) return id.empty() || id == note.id;
      return note.kind == Note::Kind::Deleting && is_unfinished && id <= note.id;
    });
  };
  return is_accounted_for(step.record.highest_id) &&
         (!is_unfinished || std::ranges::all_of(step.record.data_ids, is_accounted_for));
}

/// The ranking of the metric that the run's steps and notes record.
Ranking last_ranking(const std::vector<Step>& steps, const std::vector<Note>& notes) {
  // A choice outweighs the default, and of two choices the later stands.
  using Vote = std::tuple<bool, std::string_view, Ranking>;
  std::optional<Vote> last;
  const auto count = [&](const std::string& id, Ranking ranking) {
    if (ranking == Ranking::Unrecorded) return;
    last = std::max(last.value_or(Vote{}), Vote{ranking != Ranking::Default, id, ranking});
  };
  for (const Step& step : steps) count(step.record.id, step.record.ranking);
  for (const Note& note : notes) {
    if (note.kind == Note::Kind::Metric) count(note.id, note.ranking);
  }
  return last ? std::get<Ranking>(*last) : Ranking::Unrecorded;
}

}  // namespace

History History::of(StepStyle style, std::vector<Step> steps, std::vector<Note> notes) {
  std::ranges::sort(notes, {}, &Note::id);
  History history{.steps = {}, .ranking = last_ranking(steps, notes)};
  if (traits_of(style).steps_ascend) mark_abandoned(steps, notes);
  for (Step& step : steps) step.has_own_leftovers = are_leftovers_own(step, notes);
  for (const Note& note : notes) {
    const auto step = std::ranges::lower_bound(steps, note.step, {}, &Step::number);
    if (step == steps.end() || !step->is_listed() || !note.is_about(*step)) continue;
    if (note.kind == Note::Kind::Damaged && step->kind != Step::Kind::Linked) {
      step->kind = Step::Kind::Damaged;
    }
    if (note.kind == Note::Kind::Pinned) step->is_pinned = true;
    if (note.kind == Note::Kind::Metric) step->metric = note.metric;
  }
  history.steps = std::move(steps);
  return history;
}

const Step* History::find(std::int64_t number) const {
  const auto step = std::ranges::lower_bound(steps, number, {}, &Step::number);
  return step != steps.end() && step->number == number && step->is_listed() ? &*step : nullptr;
}

std::vector<std::int64_t> History::listed() const {
  std::vector<std::int64_t> numbers;
  for (const Step& step : steps) {
    if (step.is_listed()) numbers.push_back(step.number);
  }
  return numbers;
}

std::vector<std::int64_t> History::newest_first() const {
  std::vector<std::int64_t> numbers;
  for (const Step& step : std::views::reverse(steps)) {
    if (step.is_live()) numbers.push_back(step.number);
  }
  return numbers;
}

std::optional<std::int64_t> History::latest() const {
  for (const Step& step : std::views::reverse(steps)) {
    if (step.is_live() && step.kind != Step::Kind::Damaged) return step.number;
  }
  return std::nullopt;
}

std::optional<std::int64_t> History::latest_in_root() const {
  History of_root = *this;
  std::erase_if(of_root.steps, [](const Step& step) { return !step.is_in_root; });
  return of_root.latest();
}

std::vector<std::int64_t> History::best_first() const {
  std::vector<std::pair<double, std::int64_t>> scores;
  for (const Step& step : steps) {
    if (!step.metric || !step.is_live() || step.kind == Step::Kind::Damaged) continue;
    scores.emplace_back(ranking == Ranking::Highest ? *step.metric : -*step.metric, step.number);
  }
  std::ranges::sort(scores, std::greater{});
  std::vector<std::int64_t> numbers;
  numbers.reserve(scores.size());
  for (const auto& [score, number] : scores) numbers.push_back(number);
  return numbers;
}

std::vector<Note> History::rollbacks_known_only_from(const std::vector<std::int64_t>& numbers,
                                                     const std::vector<Note>& notes) const {
  if (std::ranges::none_of(steps, &Step::is_abandoned)) return {};
  std::vector<Step> rest = steps;
  std::erase_if(rest, [&](const Step& step) { return contains(numbers, step.number); });
  std::vector<Note> by_id = notes;
  std::ranges::sort(by_id, {}, &Note::id);
  mark_abandoned(rest, by_id);
  const auto comes_back = [&](const Step& step) {
    return step.is_live() && find(step.number)->is_abandoned;
  };
  if (std::ranges::none_of(rest, comes_back)) return {};

  std::vector<Note> missing;
  for (const Step& step : steps) {
    if (!contains(numbers, step.number) || !step.is_live() || !step.record.abandons_higher_steps) {
      continue;
    }
    missing.push_back({.kind = Note::Kind::Rollback,
                       .step = step.number,
                       .id = step.record.id,
                       .highest_step = step.number});
  }
  return missing;
}

}  // namespace shardkeep
