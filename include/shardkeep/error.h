// The one exception that the library throws.
#pragma once

#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <utility>

#include "shardkeep/error_kind.h"

#define SHARDKEEP_API __attribute__((visibility("default")))

namespace shardkeep {

/// Every failure of a save or a load. All ranks of the call throw it, with the same details. The
/// message is for people, and its wording may change. A program looks at kind().
class SHARDKEEP_API CheckpointError : public std::runtime_error {
 public:
  /// What the accessors below return.
  struct Details {
    ErrorKind kind = ErrorKind::Other;
    std::string key = {};
    std::optional<int> rank = {};
    std::string path = {};
  };

  explicit CheckpointError(const std::string& message) : CheckpointError(message, Details{}) {}
  CheckpointError(const std::string& message, Details details)
      : std::runtime_error(message), details_(std::make_shared<Details>(std::move(details))) {}

  [[nodiscard]] ErrorKind kind() const { return details_->kind; }
  /// The name of the tensor at fault, or of the first of several. Empty if there is none.
  [[nodiscard]] const std::string& key() const { return details_->key; }
  /// The rank at fault. Nothing if the ranks are at fault together.
  [[nodiscard]] std::optional<int> rank() const { return details_->rank; }
  /// The file at fault, or else the path of the call.
  [[nodiscard]] const std::string& path() const { return details_->path; }

 private:
  std::shared_ptr<const Details> details_;  // shared, so that a copy cannot throw
};

}  // namespace shardkeep
