#pragma once

#include <stdexcept>

#define SHARDKEEP_API __attribute__((visibility("default")))

namespace shardkeep {

/// Every failure of a save or a load. All ranks of the call throw it, with the rank at fault, the
/// key or file, and the cause.
class SHARDKEEP_API CheckpointError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

}  // namespace shardkeep
