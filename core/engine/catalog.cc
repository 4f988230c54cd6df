#include "engine/catalog.h"

#include <algorithm>
#include <map>

#include "engine/store_scope.h"
#include "foreign/xla_marker.h"
#include "store/subdirectory.h"

namespace shardkeep {
namespace {

using Numbers = std::vector<std::int64_t>;

std::vector<Step> join_views(const std::vector<std::vector<Step>>& by_rank) {
  std::map<std::int64_t, Step> joined;
  for (const std::vector<Step>& steps : by_rank) {
    for (const Step& step : steps) {
      Step& so_far = joined.try_emplace(step.number, step).first->second;
      if (std::tie(step.kind, step.time) > std::tie(so_far.kind, so_far.time)) so_far = step;
    }
  }
  std::vector<Step> steps;
  steps.reserve(joined.size());
  for (auto& [number, step] : joined) steps.push_back(std::move(step));
  return steps;
}

[[noreturn]] void fail_for_rival(std::int64_t step) {
  fail("another manager has saved step ", step, " under this root meanwhile; give each run a root ",
       "of its own, or go on from there with restore()");
}

/// Something else may have been put there since it was last inspected.
bool is_still_ours(Store& directory, StepStyle style, std::int64_t number) {
  using enum Step::Kind;
  const Step::Kind kind = inspect_step(directory, style, number).value_or(Step{}).kind;
  return kind != Foreign && kind != Linked && kind != Misplaced;
}

}  // namespace

void Catalog::scan(Session& session, Store& root) {
  const StoreScope scope(session, root);
  session.enter("finding the steps");
  const bool is_leader = Leadership::elect(session, root).is_leader;
  share(session, is_leader ? look(root, {}) : std::vector<Step>{});
}

std::optional<double> Catalog::admit(std::int64_t step, std::optional<double> metric) {
  const std::scoped_lock lock(mutex_);
  if (const auto same = std::ranges::find(steps_, step, &Step::number); same != steps_.end()) {
    if (same->kind == Step::Kind::Misplaced) {
      fail("the directory holds a copy of another step; move that away");
    }
    if (same->kind == Step::Kind::Linked) {
      fail("the step is a link to a checkpoint elsewhere; remove the link, or save a later step");
    }
    if (!metric && !abandoned_.contains(step)) metric = same->metric;
  }
  const auto newest = std::ranges::find_if(steps_.rbegin(), steps_.rend(), [&](const Step& other) {
    return other.is_listed() && !abandoned_.contains(other.number);
  });
  if (style_ == StepStyle::Xla || newest == steps_.rend() || newest->number <= step) return metric;
  fail("step ", step, " is lower than step ", newest->number, ", which is there already; go on ",
       "from restore(), go back with restore(step=), or give a new run a root of its own");
}

void Catalog::require_no_rival(Session& session, Store& root, std::int64_t step) {
  const StoreScope scope(session, root);
  session.enter("finding the steps");
  session.exchange(0, [&](const auto& /*arrivals*/) {
    std::vector<Step> trusted = known();
    std::erase_if(trusted, [](const Step& other) { return other.kind == Step::Kind::Unfinished; });
    for (const Step& other : look(root, trusted)) {
      if (is_rivals(other, trusted)) fail_for_rival(other.number);
    }
    return 0;
  });
  attempted_.insert(step);
}

void Catalog::settle(Session& session, Store& root, std::int64_t step, const SaveResult& saved) {
  const StoreScope scope(session, root);
  session.enter("deleting old steps");
  std::vector<Step> trusted = known();
  std::erase_if(trusted, [&](const Step& other) {
    return other.number == step || other.kind == Step::Kind::Unfinished;
  });
  if (saved.is_keeper && style_ == StepStyle::Xla) {
    const std::string& id = saved.plan->id;
    Subdirectory(root, name_of(step))
        .replace(XlaMarker::kName, scratch_name(redraw_save_id(id, session.clock().random())),
                 bytes_of(XlaMarker::at(step, time_of_save(id)).encode()));
  }
  {
    const std::scoped_lock lock(mutex_);
    damaged_.erase(step);
    abandoned_.erase(step);
  }
  const std::vector<Step> steps =
      share(session, saved.is_keeper ? look(root, trusted) : std::vector<Step>{});
  const Numbers expired = session.exchange(0, [&](const auto& /*arrivals*/) {
    for (const Step& other : steps) {
      if (other.number > step && is_rivals(other, trusted)) fail_for_rival(other.number);
    }
    return choose_expired(steps, step, retention_);
  });
  attempted_.erase(step);
  for (const Step& other : steps) {
    if (std::ranges::count(expired, other.number) > 0) pruned_.emplace(other.number, other.time);
  }
  if (!expired.empty()) remove(session, root, expired, saved.is_keeper);
}

void Catalog::remove(Session& session, Store& root, Numbers expired, bool is_keeper) {
  using Failures = std::vector<std::pair<std::int64_t, std::string>>;
  for (const auto stage : {retract_step, remove_step_data}) {
    Failures own;
    for (const std::int64_t step : is_keeper ? expired : Numbers{}) {
      try {
        Subdirectory directory(root, name_of(step));
        if (is_still_ours(directory, style_, step)) stage(directory, style_);
      } catch (const Error& error) {
        own.emplace_back(step, error.what());
        session.poll()();
      }
    }
    const Failures failures = session.exchange(own, [](const auto& all) {
      std::map<std::int64_t, std::string> first;
      for (const Failures& some : all) first.insert(some.begin(), some.end());
      return Failures(first.begin(), first.end());
    });
    for (const auto& [step, cause] : failures) std::erase(expired, step);
    if (!failures.empty()) {
      session.warn({"the step is saved, but old files remain: " + failures.front().second});
    }
    const std::scoped_lock lock(mutex_);
    std::erase_if(steps_,
                  [&](const Step& one) { return std::ranges::count(expired, one.number) > 0; });
  }
}

bool Catalog::is_rivals(const Step& step, const std::vector<Step>& trusted) const {
  return step.kind == Step::Kind::Managed && !attempted_.contains(step.number) &&
         !pruned_.contains({step.number, step.time}) &&
         !std::ranges::binary_search(trusted, step.number, {}, &Step::number);
}

/// A step in `trusted` is taken to be as it was, if it is still there.
std::vector<Step> Catalog::look(Store& root, const std::vector<Step>& trusted) const {
  const auto names = root.list("").value_or(std::vector<std::string>{});
  std::vector<std::optional<Step>> found(names.size());
  for_each_request(root, names.size(), [&](std::size_t i) {
    PollScope::poll();
    const auto number = step_number(style_, names[i]);
    if (!number) return;
    const auto known = std::ranges::lower_bound(trusted, *number, {}, &Step::number);
    Subdirectory directory(root, names[i]);
    const bool is_known = known != trusted.end() && known->number == *number;
    found[i] = is_known ? *known : inspect_step(directory, style_, *number);
  });
  std::vector<Step> steps;
  for (std::optional<Step>& step : found) {
    if (step) steps.push_back(std::move(*step));
  }
  return steps;
}

std::vector<Step> Catalog::share(Session& session, const std::vector<Step>& seen) {
  std::vector<Step> steps = session.exchange(seen, join_views);
  const std::scoped_lock lock(mutex_);
  for (Step& step : steps) {
    if (step.is_listed() && damaged_.contains(step.number)) step.kind = Step::Kind::Damaged;
  }
  return steps_ = std::move(steps);
}

void Catalog::note_restored(std::int64_t step) {
  const std::scoped_lock lock(mutex_);
  abandoned_.clear();
  for (const Step& other : steps_) {
    if (other.number > step) abandoned_.insert(other.number);
  }
}

void Catalog::note_damaged(std::int64_t step) {
  const std::scoped_lock lock(mutex_);
  damaged_.insert(step);
}

std::vector<Step> Catalog::known() {
  const std::scoped_lock lock(mutex_);
  return steps_;
}

Numbers Catalog::steps() {
  Numbers numbers;
  for (const Step& step : known()) {
    if (step.is_listed()) numbers.push_back(step.number);
  }
  return numbers;
}

std::optional<std::int64_t> Catalog::best_step() {
  const Numbers ranking = rank_by_metric(known(), retention_.is_higher_better);
  return ranking.empty() ? std::nullopt : std::optional(ranking.front());
}

}  // namespace shardkeep
