#include "save/planning.h"

#include <algorithm>
#include <map>
#include <optional>
#include <utility>

#include "base/advice.h"
#include "base/error.h"
#include "base/wire.h"
#include "directory/leaders.h"
#include "formats/dcp/flat_names.h"
#include "formats/native/manifest_json.h"
#include "manifest/file_names.h"
#include "save/plan/assign_writers.h"

namespace shardkeep {
namespace {

/// Returns the warning for nodes that were found to have versions, with their keys and ranks.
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

/// Rank 0's part of the planning: decodes the requests of all ranks, and finds or makes the plan.
class Planner {
 public:
  /// `requests` has PlanRequest::encode() of every rank.
  Planner(DedupGather requests, const SaveOptions& options) : options_(&options) {
    std::vector<std::string> machines;
    for (std::vector<int>& parts : requests.by_rank) {
      machines.push_back(requests.parts[parts.back()]);
      parts.pop_back();
      resources_.push_back(wire::decode<RankResources>(requests.parts[parts.back()]));
      parts.pop_back();
    }
    host_of_ = elect_leaders(machines);
    gathered_ = GatheredState::of(requests);
    max_lanes_ = find_max_lanes();
    cache_key_ = make_cache_key();
  }

  /// Returns the reply for a plan among `cached` that fits and that every rank has, if any does.
  [[nodiscard]] std::optional<PlanReply> reuse(const PlanCache::Plans& cached) const {
    for (const auto& plan : cached) {
      const auto has_it = [&](const RankResources& rank) {
        return std::ranges::count(rank.cached_plans, plan->token) > 0;
      };
      if (plan->cache_key == cache_key_ && std::ranges::all_of(resources_, has_it)) {
        return PlanReply{.token = plan->token,
                         .value_sizes = value_sizes(plan->value_sources, gathered_),
                         .details = plan->details};
      }
    }
    return std::nullopt;
  }

  /// Makes a new plan, without its token.
  CachedPlan make_plan() && {
    MergeResult merged = merge_states(gathered_, {.piece_bytes = options_->piece_bytes,
                                                  .policy = options_->policy,
                                                  .is_deduplicated = options_->is_deduplicated});
    Manifest& manifest = merged.manifest;
    // A manifest cannot be encoded without an id. The real one is chosen in the directory.
    manifest.id = make_save_id(/*highest=*/"", /*unix_time=*/{}, /*random=*/0);
    manifest.block_bytes = options_->block_bytes;
    if (options_->stability) separate_stable_arrays(merged, *options_->stability);
    assign_dcp_names(manifest);
    assign_writers(manifest, host_of_,
                   {.max_lanes = max_lanes_, .bytes_per_lane = options_->bytes_per_lane});

    PlanDetails details{.local_replicas = std::move(merged.local_replicas),
                        .has_uncompared_replicas =
                            merged.has_uncompared_replicas || any_uncompared_local_replicas()};
    if (!merged.differing.empty()) {
      details.warnings.push_back(describe_differences(manifest, merged.differing));
    }
    return {.manifest = std::move(manifest),
            .details = std::move(details),
            .cache_key = std::move(cache_key_),
            .value_sources = std::move(merged.value_sources)};
  }

 private:
  [[nodiscard]] bool any_uncompared_local_replicas() const {
    return std::ranges::any_of(resources_, &RankResources::has_uncompared_local_replicas);
  }

  /// Returns the most lanes that every rank can have, as the ranks of a host share its limit.
  [[nodiscard]] int find_max_lanes() const {
    std::vector<int> ranks_on_host(host_of_.size());
    for (const int host : host_of_) ++ranks_on_host[host];
    int lanes = limits::kFilesPerRank;
    for (std::size_t rank = 0; rank < resources_.size(); ++rank) {
      const auto [per_host, per_rank] = resources_[rank].lanes;
      lanes = std::clamp(std::min(per_rank, per_host / ranks_on_host[host_of_[rank]]), 1, lanes);
    }
    return lanes;
  }

  /// Returns CachedPlan::cache_key, which must cover every input of make_plan().
  [[nodiscard]] std::string make_cache_key() const {
    wire::Encoder key;
    key.put(
        Dims{max_lanes_, options_->piece_bytes, options_->block_bytes, options_->bytes_per_lane});
    key.put(std::pair(options_->policy.keeps_unlike_tensors_per_rank, options_->is_deduplicated));
    key.put(host_of_);
    key.put(options_->stability ? options_->stability->cache_key() : "");
    key.put(any_uncompared_local_replicas());
    return key.take() + cache_key_of(gathered_);
  }

  const SaveOptions* options_;
  std::vector<RankResources> resources_;  // by rank
  std::vector<int> host_of_;              // by rank: the lowest rank on its host
  GatheredState gathered_;
  int max_lanes_ = 1;
  std::string cache_key_;
};

}  // namespace

DedupGather::Parts PlanRequest::encode() && {
  DedupGather::Parts parts = std::move(description);
  parts.push_back(wire::encode(resources));
  parts.push_back(std::move(machine));
  return parts;
}

Plan plan_save(Session& session, PlanRequest request, const SaveOptions& options) {
  const PlanCache::Plans cached = options.plans ? options.plans->all() : PlanCache::Plans{};
  for (const auto& plan : cached) request.resources.cached_plans.push_back(plan->token);

  const auto fresh = std::make_shared<CachedPlan>();
  std::vector<int> own_parts = cached.empty() ? std::vector<int>{} : cached.front()->own_parts;
  PlanReply reply =
      session.gather_deduplicated(std::move(request).encode(), own_parts, [&](DedupGather all) {
        Planner planner(std::move(all), options);
        if (auto reused = planner.reuse(cached)) return std::move(*reused);
        *fresh = std::move(planner).make_plan();
        return PlanReply{.token = session.clock().random(),
                         .manifest = session.size() > 1
                                         ? encode_manifest_without_dcp_names(fresh->manifest)
                                         : "",
                         .details = fresh->details};
      });

  const auto found = std::ranges::find(cached, reply.token, &CachedPlan::token);
  const bool is_cached = found != cached.end();
  if (!is_cached && session.rank() != 0) {
    fresh->manifest = decode_manifest(reply.manifest);
    assign_dcp_names(fresh->manifest);
  }
  fresh->token = reply.token;
  fresh->own_parts = std::move(own_parts);
  const std::shared_ptr<const CachedPlan> chosen = is_cached ? *found : fresh;
  if (options.plans) options.plans->use(chosen);

  // The save gets a copy of the manifest, as it will fill in its id.
  Plan plan{.manifest = std::make_shared<Manifest>(chosen->manifest),
            .details = std::move(reply.details)};
  if (is_cached) resize_values(*plan.manifest, reply.value_sizes);
  return plan;
}

}  // namespace shardkeep
