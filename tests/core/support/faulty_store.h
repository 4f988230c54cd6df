// A wrapper that injects faults into any Store.
#pragma once

#include <functional>
#include <map>
#include <mutex>
#include <set>
#include <string>

#include "store/forwarding_store.h"

namespace shardkeep::test {

/// One call on a FaultyStore or on one of its files.
struct Operation {
  std::string verb;  // the Store's or the file's method
  std::string name;
  std::int64_t bytes = 0;
};

/// One host's view of another Store, with faults of the test's choosing.
class FaultyStore final : public ForwardingStore {
 public:
  struct Faults {
    /// The hooks run around every operation, and may throw or stall. To throw afterwards is to lose
    /// the reply to an operation that took effect.
    std::function<void(const Operation&)> before = [](const Operation&) {};
    std::function<void(const Operation&)> after = [](const Operation&) {};
    /// Listings and missing names are cached for ever.
    bool caches = false;
    /// Data files silently lose the end of every write.
    bool shortens_data = false;
    Traits traits = {};
  };

  FaultyStore(Store& real, Faults faults) : ForwardingStore(real), faults_(std::move(faults)) {}

  [[nodiscard]] Traits traits() const override { return faults_.traits; }
  /// Differs from that of every other FaultyStore, as each stands for a host of its own.
  std::string identity() override;
  std::optional<std::vector<std::string>> list(const std::string& directory) override;
  void make_directory(const std::string& directory) override;
  std::unique_ptr<FileWriter> create(const std::string& name, const FilePlan& plan) override;
  std::unique_ptr<FileReader> open(const std::string& name) override;
  void replace(const std::string& name, const std::string& scratch, Bytes contents) override;
  void remove(const std::string& name) override;
  void remove_directory(const std::string& directory) override;

 private:
  class Writer;
  class Reader;

  /// Runs `action` between the two hooks.
  void perform(const Operation& operation, const std::function<void()>& action) const;

  Faults faults_;
  std::mutex mutex_;
  std::map<std::string, std::optional<std::vector<std::string>>> listings_;
  std::set<std::string> misses_;
};

}  // namespace shardkeep::test
