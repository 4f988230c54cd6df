// The ranks that take part in a call, and how they reach each other.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "shardkeep/error.h"

namespace shardkeep {

/// How ranks in different processes reach each other: a small store that all of them see, such as
/// Redis, etcd or a job's own rendezvous. Keys are short text, and values are up to 3 MiB of any
/// bytes. What a method did is visible to all ranks once it returns.
///
/// No method may wait for another rank. Each throws a std::exception if it fails, and should do so
/// within seconds, since a call's timeout cannot interrupt it. Two jobs that run at the same time
/// must not see each other's keys. Those of an earlier run do no harm. A rank calls it from one
/// thread at a time, which need not be the caller's.
class SHARDKEEP_API KeyValueStore {
 public:
  virtual ~KeyValueStore() = default;

  /// Replaces any value that the key has.
  virtual void set(const std::string& key, const std::string& value) = 0;
  /// The key's value, or nothing if it has none.
  virtual std::optional<std::string> get(const std::string& key) = 0;
  /// Removes the key. One that is absent is no error.
  virtual void erase(const std::string& key) = 0;

  /// Sets the key unless it has a value, and returns the value that it then has. Override it if the
  /// store can do that in one step, as Redis's SET NX can. Otherwise two ranks that fail at the
  /// very same moment may each report its own failure, and not both the same.
  virtual std::string set_if_absent(const std::string& key, const std::string& value) {
    if (auto held = get(key)) return *held;
    set(key, value);
    return value;
  }
};

/// One member of a group that saves and loads together. Copies of it are the same member, which
/// makes one call at a time. Keep it for the whole job, as it counts its calls.
class SHARDKEEP_API Rank {
 public:
  /// A group of one.
  Rank();
  /// Number `index`, from 0, of `count` ranks that all have the same store.
  Rank(int index, int count, std::shared_ptr<KeyValueStore> store);
  // A move copies too, so that no Rank is ever empty.
  Rank(const Rank&) = default;
  Rank& operator=(const Rank&) = default;

  /// A whole group within this process. Each of its ranks is for a thread of its own.
  static std::vector<Rank> for_threads(int count);

  /// This rank's number, from 0, and the size of its group.
  [[nodiscard]] int index() const;
  [[nodiscard]] int count() const;

 private:
  struct Member;
  friend class Collective;
  explicit Rank(std::shared_ptr<Member> member);

  std::shared_ptr<Member> member_;
};

}  // namespace shardkeep
