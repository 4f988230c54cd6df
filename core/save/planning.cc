#include "save/planning.h"

#include <algorithm>
#include <map>

#include "base/advice.h"
#include "directory/contents.h"
#include "formats/dcp/flat_names.h"
#include "formats/native/manifest_json.h"
#include "load/match/version_choice.h"
#include "save/plan/assign_writers.h"

namespace shardkeep {
namespace {

/// What a rank adds to its description, besides its machine.
struct Means {
  Lanes lanes;
  bool has_uncompared_copies = false;
  std::vector<std::uint64_t> cached;

  static auto fields(auto& self) {
    return std::tie(self.lanes, self.has_uncompared_copies, self.cached);
  }
};

struct Answer {
  std::uint64_t token = 0;
  /// If the token is that of a cached plan.
  Dims value_sizes;
  // Otherwise:
  std::string manifest;
  // In both cases:
  PlanFindings findings;

  static auto fields(auto& self) {
    return std::tie(self.token, self.value_sizes, self.manifest, self.findings);
  }
};

/// The warning for nodes that were found to have versions. It names the keys and the ranks.
std::string describe_differences(const Manifest& manifest, const std::vector<int>& differing) {
  const auto children = list_children(manifest.nodes);
  std::vector<std::string> names;
  std::map<std::string, std::vector<std::string>> names_by_holders;
  for (const int node : differing) {
    names.push_back(in_quotes(dotted_name(manifest.nodes, node)));
    if (names.size() > limits::kItemsInMessage) continue;
    names_by_holders[describe_holders(manifest, children[node])].push_back(names.back());
  }
  std::string text = concat("ranks hold different values under ", short_list(names));
  for (const auto& [holders, some] : names_by_holders) {
    text += concat("; ", names_by_holders.size() > 1 ? "for " + short_list(some) + " " : "",
                   "there are ", holders);
  }
  return text + ". Each version is stored, and goes back to its ranks on the same layout" +
         advice(Advice::MarkPerRank);
}

/// Rank 0's part.
class Planner {
 public:
  Planner(DedupGather pool, const SaveOptions& options) : options_(&options) {
    std::vector<std::string> machines;
    for (std::vector<int>& parts : pool.by_rank) {
      machines.push_back(pool.parts[parts.back()]);
      parts.pop_back();
      means_.push_back(wire::decode<Means>(pool.parts[parts.back()]));
      parts.pop_back();
    }
    hosts_ = elect_leaders(machines);
    gathered_ = GatheredState::of(pool);
    limit_lanes();
    wire::Encoder cache_key;
    cache_key.put(
        Dims{max_lanes_, options.piece_bytes, options.block_bytes, options.bytes_per_lane});
    cache_key.put(std::pair(options.policy.keeps_unlike_tensors_per_rank, options.is_deduplicated));
    cache_key.put(hosts_);
    cache_key.put(has_uncompared_copies());
    cache_key_ = cache_key.take() + cache_key_of(gathered_);
  }

  [[nodiscard]] std::optional<Answer> reuse(const PlanCache::Plans& cached) const {
    for (const auto& plan : cached) {
      const auto has_it = [&](const Means& one) {
        return std::ranges::count(one.cached, plan->token) > 0;
      };
      if (plan->cache_key == cache_key_ && std::ranges::all_of(means_, has_it)) {
        return Answer{plan->token, value_sizes(plan->value_sources, gathered_), "", plan->findings};
      }
    }
    return std::nullopt;
  }

  void plan(CachedPlan& out) {
    Merged merged = merge_states(
        gathered_, {options_->piece_bytes, options_->policy, options_->is_deduplicated});
    out.manifest = std::move(merged.manifest);
    out.manifest.id = make_save_id("", {}, 0);  // a manifest cannot travel without one
    out.manifest.block_bytes = options_->block_bytes;
    assign_dcp_names(out.manifest);
    assign_writers(out.manifest, hosts_, {max_lanes_, options_->bytes_per_lane});
    out.cache_key = std::move(cache_key_);
    out.value_sources = std::move(merged.value_sources);
    out.findings.local_copies = std::move(merged.local_copies);
    out.findings.has_unproved_replicas = merged.has_unproved_replicas || has_uncompared_copies();
    if (!merged.differing.empty()) {
      out.findings.warnings.push_back(describe_differences(out.manifest, merged.differing));
    }
  }

 private:
  [[nodiscard]] bool has_uncompared_copies() const {
    return std::ranges::any_of(means_, &Means::has_uncompared_copies);
  }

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
  GatheredState gathered_;
  std::vector<int> hosts_;
  int max_lanes_ = limits::kFilesPerRank;
  std::string cache_key_;
};

/// On rank 0, a new plan goes to `fresh`.
Answer ask(Session& session, PlanRequest request, const SaveOptions& options,
           const PlanCache::Plans& cached, CachedPlan& fresh) {
  DedupGather::Parts& parts = request.description;
  Means means{request.lanes, request.has_uncompared_copies, {}};
  for (const auto& plan : cached) means.cached.push_back(plan->token);
  parts.push_back(wire::encode(means));
  parts.push_back(options.machine);
  return session.gather_deduplicated(parts, [&](DedupGather pool) {
    Planner planner(std::move(pool), options);
    if (auto answer = planner.reuse(cached)) return std::move(*answer);
    planner.plan(fresh);
    return Answer{session.clock().random(),
                  {},
                  session.size() > 1 ? encode_manifest(fresh.manifest) : "",
                  fresh.findings};
  });
}

}  // namespace

Plan plan_save(Session& session, PlanRequest request, const SaveOptions& options) {
  const PlanCache::Plans cached = options.plans ? options.plans->all() : PlanCache::Plans{};
  const auto fresh = std::make_shared<CachedPlan>();
  Answer answer = ask(session, std::move(request), options, cached, *fresh);
  const auto known = std::ranges::find(cached, answer.token, &CachedPlan::token);
  const bool is_cached = known != cached.end();
  if (!is_cached && session.rank() != 0) fresh->manifest = decode_manifest(answer.manifest);
  fresh->token = answer.token;
  const std::shared_ptr<const CachedPlan> plan = is_cached ? *known : fresh;
  if (options.plans) options.plans->use(plan);
  Plan result{std::make_shared<Manifest>(plan->manifest), std::move(answer.findings)};
  if (is_cached) resize_values(*result.manifest, answer.value_sizes);
  return result;
}

void attend_planning(Session& session, PlanRequest request, const SaveOptions& options) {
  CachedPlan unused;
  ask(session, std::move(request), options, {}, unused);
}

}  // namespace shardkeep
