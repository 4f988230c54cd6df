#include "engine/planning.h"

#include <algorithm>
#include <map>

#include "engine/directory.h"
#include "format/dcp_names.h"
#include "format/manifest_json.h"
#include "plan/balance.h"

namespace shardkeep {
namespace {

/// What a rank adds to its description, besides its machine.
struct Means {
  Lanes lanes;
  std::vector<std::uint64_t> cached;

  static auto fields(auto& self) { return std::tie(self.lanes, self.cached); }
};

struct Answer {
  std::uint64_t token = 0;
  /// If the token is that of a cached plan.
  Dims value_sizes;
  // Otherwise:
  std::string manifest;
  std::vector<std::string> warnings;

  static auto fields(auto& self) {
    return std::tie(self.token, self.value_sizes, self.manifest, self.warnings);
  }
};

/// Rank 0's part.
class Planner {
 public:
  Planner(Pool pool, const SaveOptions& options) : options_(&options) {
    std::vector<std::string> machines;
    for (std::vector<int>& parts : pool.by_rank) {
      machines.push_back(pool.parts[parts.back()]);
      parts.pop_back();
      means_.push_back(wire::decode<Means>(pool.parts[parts.back()]));
      parts.pop_back();
    }
    hosts_ = elect_leaders(machines);
    census_ = Census::of(pool);
    limit_lanes();
    wire::Encoder premises;
    premises.put(
        Dims{max_lanes_, options.piece_bytes, options.block_bytes, options.bytes_per_lane});
    premises.put(std::pair(options.lenient, options.is_deduplicated));
    premises.put(hosts_);
    premises_ = premises.take() + premises_of(census_);
  }

  [[nodiscard]] std::optional<Answer> reuse(const PlanCache::Plans& cached) const {
    for (const auto& plan : cached) {
      const auto has_it = [&](const Means& one) {
        return std::ranges::count(one.cached, plan->token) > 0;
      };
      if (plan->premises == premises_ && std::ranges::all_of(means_, has_it)) {
        return Answer{plan->token, value_sizes(plan->value_sources, census_), "", plan->warnings};
      }
    }
    return std::nullopt;
  }

  void plan(CachedPlan& out) {
    Merged merged = merge_states(
        census_, {options_->piece_bytes, options_->lenient, options_->is_deduplicated});
    out.manifest = std::move(merged.manifest);
    out.manifest.id = make_save_id("", {}, 0);  // a manifest cannot travel without one
    out.manifest.block_bytes = options_->block_bytes;
    assign_dcp_names(out.manifest);
    assign_writers(out.manifest, hosts_, {max_lanes_, options_->bytes_per_lane});
    out.premises = std::move(premises_);
    out.value_sources = std::move(merged.value_sources);
    if (merged.differing.empty()) return;
    out.warnings.push_back(
        concat("ranks hold different values under ", short_list(merged.differing),
               "; each rank's is stored, and goes back to it at the same world size. Wrap such "
               "state in shardkeep.PerRank to say that this is meant"));
  }

 private:
  void limit_lanes() {
    std::vector<int> ranks_on_host(hosts_.size());
    for (const int host : hosts_) ++ranks_on_host[host];
    for (std::size_t rank = 0; rank < means_.size(); ++rank) {
      const auto [per_host, per_rank] = means_[rank].lanes;
      max_lanes_ =
          std::clamp(std::min(per_rank, per_host / ranks_on_host[hosts_[rank]]), 1, max_lanes_);
    }
  }

  const SaveOptions* options_;
  std::vector<Means> means_;
  Census census_;
  std::vector<int> hosts_;
  int max_lanes_ = limits::kFilesPerRank;
  std::string premises_;
};

/// On rank 0, a new plan goes to `fresh`.
Answer ask(Session& session, Pool::Parts parts, Lanes lanes, const SaveOptions& options,
           const PlanCache::Plans& cached, CachedPlan& fresh) {
  Means means{lanes, {}};
  for (const auto& plan : cached) means.cached.push_back(plan->token);
  parts.push_back(wire::encode(means));
  parts.push_back(options.machine);
  return session.exchange_pooled(parts, [&](Pool pool) {
    Planner planner(std::move(pool), options);
    if (auto answer = planner.reuse(cached)) return std::move(*answer);
    planner.plan(fresh);
    return Answer{session.clock().random(),
                  {},
                  session.size() > 1 ? encode_manifest(fresh.manifest) : "",
                  fresh.warnings};
  });
}

}  // namespace

Plan plan_save(Session& session, Pool::Parts description, Lanes lanes, const SaveOptions& options) {
  const PlanCache::Plans cached = options.plans ? options.plans->all() : PlanCache::Plans{};
  const auto fresh = std::make_shared<CachedPlan>();
  Answer answer = ask(session, std::move(description), lanes, options, cached, *fresh);
  const auto known = std::ranges::find(cached, answer.token, &CachedPlan::token);
  const bool is_cached = known != cached.end();
  if (!is_cached && session.rank() != 0) fresh->manifest = decode_manifest(answer.manifest);
  fresh->token = answer.token;
  const std::shared_ptr<const CachedPlan> plan = is_cached ? *known : fresh;
  if (options.plans) options.plans->use(plan);
  Plan result{std::make_shared<Manifest>(plan->manifest), std::move(answer.warnings)};
  if (is_cached) resize_values(*result.manifest, answer.value_sizes);
  return result;
}

void attend_planning(Session& session, Pool::Parts description, Lanes lanes,
                     const SaveOptions& options) {
  CachedPlan unused;
  ask(session, std::move(description), lanes, options, {}, unused);
}

}  // namespace shardkeep
