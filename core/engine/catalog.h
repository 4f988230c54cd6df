// A manager's knowledge of the steps under its root, which is the same on all ranks.
#pragma once

#include <cstdint>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "engine/save.h"
#include "engine/step_directory.h"

namespace shardkeep {

/// The methods with a session are collective, and one runs at a time. The others may run beside.
class Catalog {
 public:
  Catalog(StepStyle style, Retention retention) : style_(style), retention_(retention) {}

  /// Looks at every step anew.
  void scan(Session& session, Store& root);

  /// Throws unless `step` may be saved now. Returns its metric, which may be the one that it had.
  std::optional<double> admit(std::int64_t step, std::optional<double> metric);

  /// Comes before `step` is written. Throws if another manager has saved since this one looked.
  void require_no_rival(Session& session, Store& root, std::int64_t step);

  /// Follows the commit of `step` in its session, and deletes what is no longer kept.
  void settle(Session& session, Store& root, std::int64_t step, const SaveResult& saved);

  /// The run goes on from `step`, and so may save below any later ones.
  void note_restored(std::int64_t step);
  /// It no longer counts as one that is kept.
  void note_damaged(std::int64_t step);

  [[nodiscard]] std::string name_of(std::int64_t step) const { return step_name(style_, step); }
  /// In ascending order.
  std::vector<std::int64_t> steps();
  std::optional<std::int64_t> best_step();

 private:
  std::vector<Step> look(Store& root, const std::vector<Step>& trusted) const;
  [[nodiscard]] bool is_rivals(const Step& step, const std::vector<Step>& trusted) const;
  std::vector<Step> share(Session& session, const std::vector<Step>& seen);
  void remove(Session& session, Store& root, std::vector<std::int64_t> expired, bool is_keeper);
  std::vector<Step> known();

  StepStyle style_;
  Retention retention_;
  std::mutex mutex_;
  std::vector<Step> steps_;
  std::set<std::int64_t> damaged_;
  /// Its own saves that failed, and may have committed all the same.
  std::set<std::int64_t> attempted_;
  /// By number and time. On a bucket, a request that lands late can bring back a manifest.
  std::set<std::pair<std::int64_t, std::string>> pruned_;
  /// Steps above the one that was restored, which do not stand in the way.
  std::set<std::int64_t> abandoned_;
};

}  // namespace shardkeep
