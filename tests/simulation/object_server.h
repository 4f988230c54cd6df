// An object store, behind the core's own ObjectStore with its retries.
#pragma once

#include <map>
#include <memory>
#include <string>

#include "chaos.h"
#include "store/bucket.h"

namespace shardkeep::simulation {

class ObjectServer {
 public:
  explicit ObjectServer(Chaos& chaos) : chaos_(&chaos) {}

  std::unique_ptr<Bucket> make_client(const std::string& directory);

  /// Whether any request was given up by its client and went on all the same.
  [[nodiscard]] bool has_had_stragglers() const { return has_had_stragglers_; }

 private:
  class Client;
  using Effect = std::function<void()>;

  /// Throws unless the request is answered. `change` owns what it needs, as it may outlive the
  /// call.
  void request(std::string_view verb, const std::string& name, const Poll& poll,
               const Effect& change = {});

  Chaos* chaos_;
  std::map<std::string, std::string> objects_;
  std::multimap<Time, Effect> stragglers_;
  bool has_had_stragglers_ = false;
};

}  // namespace shardkeep::simulation
