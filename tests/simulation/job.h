// Processes that make collective calls together, each of which must end in time.
#pragma once

#include <functional>
#include <optional>
#include <string>

#include "manager/manager.h"
#include "store/subdirectory.h"
#include "world.h"

namespace shardkeep::simulation {

inline bool mentions(const Error& error, std::string_view phrase) {
  return std::string_view(error.what()).find(phrase) != std::string_view::npos;
}

/// What one process of a job has to work with.
class Rank {
 public:
  Rank(World& world, const JobPlan& plan, std::unique_ptr<Group> group);

  [[nodiscard]] World& world() const { return *world_; }
  [[nodiscard]] const JobPlan& plan() const { return *plan_; }
  [[nodiscard]] int number() const { return group_->rank(); }
  [[nodiscard]] int host() const { return plan_->hosts[number()]; }
  [[nodiscard]] Model make_model() const {
    return {plan_->sharding, number(), group_->size(), world_->scenario->frozen_for};
  }

  [[nodiscard]] Store& root() const { return *root_; }
  /// The root itself, if there is no manager.
  Store& directory(std::int64_t step);

  void run_session(const char* verb, std::int64_t step, const std::function<void(Session&)>& work);
  /// Runs `work` in a session, and returns its failure.
  std::optional<Error> call(const char* verb, std::int64_t step,
                            const std::function<void(Session&)>& work);
  /// Runs `work`, which may take so many timeouts one after the other, and returns its failure.
  std::optional<Error> attempt(const char* verb, int timeouts, const std::function<void()>& work);

  /// Collective. The core's own Manager on the root, or null if `failure` is set.
  std::shared_ptr<Manager> open_manager(const Schedule::Rules& schedule,
                                        std::optional<Error>& failure, bool has_local_tier = false);

 private:
  [[nodiscard]] SessionOptions session_options() const;

  World* world_;
  const JobPlan* plan_;
  std::unique_ptr<Group> group_;
  std::unique_ptr<Store> root_;
  std::deque<Subdirectory> steps_;
};

/// Starts a process for each rank, which runs `program` after `delay`.
void launch_job(World& world, const std::string& name, const JobPlan& plan, Network::Keys& keys,
                Time delay, const std::function<void(Rank&)>& program);

}  // namespace shardkeep::simulation
