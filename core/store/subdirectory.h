// A directory within a Store, as a Store of its own.
#pragma once

#include <string>
#include <utility>

#include "store/forwarding_store.h"

namespace shardkeep {

/// The directory `name` within `parent`, such as one step of a run. `parent` must outlive it. An
/// empty name stands for the parent's own directory.
class Subdirectory : public ForwardingStore {
 public:
  Subdirectory(Store& parent, std::string name) : ForwardingStore(parent), name_(std::move(name)) {}

  std::string identity() override {
    const std::string parent = inner().identity();
    return parent.empty() ? "" : parent + "/" + name_;
  }

 protected:
  [[nodiscard]] std::string inner_name(const std::string& name) const override {
    return name.empty() || name_.empty() ? name_ + name : name_ + "/" + name;
  }

 private:
  std::string name_;
};

}  // namespace shardkeep
