#pragma once

#include <functional>

#include "job.h"

namespace shardkeep::simulation {

/// What one job of trainers has to do.
struct Training {
  int act = 0;
  /// The job's saves have the versions after this one.
  int last_version = 0;
  bool has_other_job = false;
  /// Called on rank 0, with the number of saves that it has made.
  std::function<void(int)> before_save = [](int /*made*/) {};
};

/// Saves as often as the plan says, and goes on after a failure. Only a fault or another job may
/// cause one.
void train(Rank& rank, const Training& training);

}  // namespace shardkeep::simulation
