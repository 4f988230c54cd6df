// The checks before an optimizer's parameters are paired by position. Pure.
//
// Nothing can prove that a position still means the same parameter, and a wrong guess would give a
// parameter another's moments in silence. So each check looks for one sign that it does not.
#pragma once

#include <string>
#include <vector>

#include "load/match/parameters.h"

namespace shardkeep {

/// Each require_ method throws a Mismatch. `unnamed` are positions in `live` of parameters that
/// have nothing but their position, one of which the error names. The arguments must outlive the
/// object.
class PositionChecks {
 public:
  PositionChecks(const SavedOptimizer& saved, const std::vector<LiveParameter>& live)
      : saved_(&saved), live_(&live) {}

  /// The groups must have the sizes of those of the first stage. That stage must be this rank's
  /// own, if other stages list other parameters.
  void require_same_groups(int unnamed) const;

  /// A parameter that was paired by name must be at its saved position. `partners` has that
  /// position for each live parameter, or kNone.
  void require_none_moved(int unnamed, const std::vector<int>& partners) const;

  /// Where pipeline stages saved under one key, a position means something else on each. So this
  /// rank must have saved both the optimizer and the weight, or else every stage the weight.
  void require_same_stage(const std::vector<int>& unnamed) const;

  /// An optimizer is usually built from its model's parameters, in their order. So the model must
  /// have them in the saved order, if the checkpoint has kept that.
  void require_same_order(const std::vector<int>& unnamed) const;

  /// What messages call a live parameter.
  [[nodiscard]] std::string label(int parameter) const;

 private:
  [[noreturn]] void refuse(int unnamed, const std::string& reason) const;
  [[nodiscard]] bool has_saved(int node) const {
    return saved_->manifest->is_held_by(node, saved_->rank);
  }

  const SavedOptimizer* saved_;
  const std::vector<LiveParameter>* live_;
};

}  // namespace shardkeep
