#include "manager/root_reader.h"

#include <algorithm>
#include <ranges>
#include <set>

#include "base/error.h"
#include "base/poll.h"
#include "formats/foreign_run.h"
#include "manager/step_directory.h"
#include "manager/step_index.h"
#include "manifest/file_names.h"
#include "store/subdirectory.h"

namespace shardkeep {
namespace {

/// Adds the steps of another stack's run, from which this one can begin. Once the root has a step
/// of its own, they no longer count: nothing tells them from an export that lies beside the run.
void add_foreign_steps(Store& root, const std::vector<std::string>& names,
                       std::vector<Step>& steps) {
  if (std::ranges::any_of(steps, &Step::is_listed)) return;
  for (const auto& [number, directory] : find_foreign_run(root, names, StepSearch::All).steps) {
    auto same = std::ranges::lower_bound(steps, number, {}, &Step::number);
    if (same == steps.end() || same->number != number) same = steps.emplace(same);
    if (same->kind != Step::Kind::Unfinished) continue;
    *same = {.number = number, .kind = Step::Kind::Unmanaged, .foreign_directory = directory};
  }
}

}  // namespace

RootListing RootListing::of(Store& root, StepStyle style) {
  RootListing listing;
  for (std::string& name : root.list("").value_or(std::vector<std::string>{})) {
    if (const auto number = step_number(style, name)) {
      listing.steps.push_back(*number);
    } else if (auto id = step_index_id(name)) {
      listing.index_ids.push_back(std::move(*id));
    } else if (Note::named(name)) {
      listing.notes.push_back(std::move(name));
    } else {
      listing.others.push_back(std::move(name));
    }
  }
  std::ranges::sort(listing.steps);
  std::ranges::sort(listing.notes);
  std::ranges::sort(listing.index_ids);
  std::ranges::sort(listing.others);
  return listing;
}

std::vector<Note> parse_notes(const std::vector<std::string>& names) {
  std::vector<Note> notes;
  for (const std::string& name : names) {
    if (auto note = Note::named(name)) notes.push_back(std::move(*note));
  }
  return notes;
}

RootView RootReader::look(Store& root, RootListing listing, std::optional<std::int64_t> focus) {
  // A trainer may commit one step and delete another while they are inspected in turn.
  for (int attempt = 1;; ++attempt) {
    listing_ = std::move(listing);
    if (update(root, focus) || attempt == limits::kAttemptsInRace) break;
    listing = RootListing::of(root, style_);
    if (listing == listing_) break;
  }
  RootView view{.steps = steps(), .notes = listing_.notes};
  if (traits_of(style_).may_follow_other_stacks)
    add_foreign_steps(root, listing_.others, view.steps);
  return view;
}

/// Whether the run should have an index.
bool RootReader::is_long() const {
  return traits_of(style_).may_have_index && listing_.steps.size() > retention_.unindexed_steps;
}

/// Brings `known_` in line with `listing_`. False if something that was listed is not there whole.
bool RootReader::update(Store& root, std::optional<std::int64_t> focus) {
  if (is_long() && !read_index(root) && RootListing::of(root, style_) != listing_) return false;
  std::erase_if(known_, [&](const auto& one) {
    return !std::ranges::binary_search(listing_.steps, one.first);
  });
  std::set<std::int64_t> doubted;
  if (focus) doubted.insert(*focus);
  for (const Note& note : parse_notes(listing_.notes)) {
    if (note.kind == Note::Kind::Deleting) doubted.insert(note.step);
  }
  const bool trusts = listing_.steps.size() > retention_.unindexed_steps;
  std::vector<std::int64_t> due;
  std::ranges::copy_if(listing_.steps, std::back_inserter(due), [&](std::int64_t number) {
    const auto known = known_.find(number);
    return !trusts || known == known_.end() || !is_final(known->second.step) ||
           doubted.contains(number);
  });
  bool is_whole = true;
  std::set<std::int64_t> checked;
  do {  // if one of the decisive steps has changed, another takes its place
    is_whole &= inspect(root, due);
    checked.insert(due.begin(), due.end());
    due = decisive_steps();
    std::erase_if(due, [&](std::int64_t number) { return checked.contains(number); });
  } while (!due.empty());
  return is_whole;
}

/// Takes over the newest whole index, unless it has done so. False if one vanished meanwhile.
bool RootReader::read_index(Store& root) {
  bool is_there = true;
  for (const std::string& id : std::views::reverse(listing_.index_ids)) {
    if (id == index_id_) break;
    const auto text = read_file(root, step_index_name(id), limits::kStepIndexBytes);
    is_there &= text.has_value();
    auto indexed = decode_step_index(text.value_or(""));
    if (!indexed) continue;  // it is just being written, or its writer died
    std::map<std::int64_t, Known> known;
    for (Step& step : *indexed) {
      const auto old = known_.find(step.number);
      const bool is_first_hand = old != known_.end() && old->second.is_first_hand &&
                                 old->second.step.record.manifest_id == step.record.manifest_id;
      const std::int64_t number = step.number;
      known.emplace_hint(known.end(), number,
                         is_first_hand ? std::move(old->second) : Known{std::move(step)});
    }
    known_ = std::move(known);
    index_id_ = id;
    index_text_ = text.value_or("");
    return true;
  }
  return is_there;
}

/// Reads these steps' directories into `known_`. Returns whether all of them are listed steps.
bool RootReader::inspect(Store& root, const std::vector<std::int64_t>& numbers) {
  std::vector<std::optional<Step>> found(numbers.size());
  for_each_request(root, numbers.size(), [&](std::size_t i) {
    PollScope::poll();
    const auto known = known_.find(numbers[i]);
    const bool has_read = known != known_.end() && known->second.is_first_hand;
    Subdirectory directory(root, step_name(style_, numbers[i]));
    found[i] =
        inspect_step(directory, style_, numbers[i], has_read ? &known->second.step : nullptr);
  });
  bool are_listed = true;
  for (std::size_t i = 0; i < numbers.size(); ++i) {
    std::optional<Step>& step = found[i];
    are_listed &= step && step->is_listed();
    known_.erase(numbers[i]);
    if (step) known_.emplace(numbers[i], Known{.step = std::move(*step), .is_first_hand = true});
  }
  return are_listed;
}

std::vector<Step> RootReader::steps() const {
  std::vector<Step> steps;
  steps.reserve(known_.size());
  for (const auto& [number, known] : known_) steps.push_back(known.step);
  return steps;
}

/// The steps that a restart would take, and those that retention keeps in the place of others.
std::vector<std::int64_t> RootReader::decisive_steps() const {
  const History history = History::of(style_, steps(), parse_notes(listing_.notes));
  std::set<std::int64_t> decisive;
  const auto take = [&](const std::vector<std::int64_t>& numbers, std::int64_t count) {
    const auto wanted = std::clamp<std::int64_t>(count, 1, limits::kUnindexedSteps);
    decisive.insert(numbers.begin(), numbers.begin() + std::min(wanted, std::ssize(numbers)));
  };
  take(history.newest_first(), retention_.last);
  take(history.best_first(), retention_.best);
  return {decisive.begin(), decisive.end()};
}

bool RootReader::has_current_index() const {
  return listing_.index_ids == std::vector{index_id_} && !index_text_.empty();
}

bool RootReader::needs_index_before_saving(std::int64_t step) const {
  if (listing_.index_ids.empty())
    return is_long() && std::ranges::binary_search(listing_.steps, step);
  return !has_current_index() || has_indexed_step(index_text_, step);
}

void RootReader::write_index(Store& root, Clock& clock) {
  std::string text = is_long() ? encode_step_index(steps()) : "";
  if (has_current_index() && text == index_text_) return;
  std::vector<std::string>& ids = listing_.index_ids;
  index_text_.clear();
  if (!text.empty()) {
    // The id is taken even if the write fails, as it may land all the same.
    index_id_ = make_save_id(std::max(index_id_, ids.empty() ? "" : ids.back()), clock.unix_time(),
                             clock.random());
    write_file(root, step_index_name(index_id_), bytes_of(text));
  }
  for (const std::string& old : ids) root.remove(step_index_name(old));
  if (!ids.empty()) root.sync("");
  ids.assign(text.empty() ? 0 : 1, index_id_);
  index_text_ = std::move(text);
}

}  // namespace shardkeep
