#include "engine/planning.h"

#include <algorithm>
#include <map>

#include "base/crc32.h"
#include "engine/directory.h"
#include "format/dcp_names.h"
#include "format/manifest_json.h"
#include "plan/balance.h"

namespace shardkeep {
namespace {

struct Introduction {
  std::string machine;
  Lanes lanes;
  std::string outline_digest;
  Holdings holdings;
  std::vector<std::uint64_t> cached;

  static auto fields(auto& self) {
    return std::tie(self.machine, self.lanes.per_host, self.lanes.per_rank, self.outline_digest,
                    self.holdings, self.cached);
  }
};

struct Answer {
  std::uint64_t token = 0;
  /// If the token is that of a cached plan.
  Dims value_sizes;
  /// Otherwise, the first rank with each outline.
  std::vector<int> senders;

  static auto fields(auto& self) { return std::tie(self.token, self.value_sizes, self.senders); }
};

/// Rank 0's part.
class Planner {
 public:
  Planner(Clock& clock, const SaveOptions& options, const PlanCache::Plans& cached)
      : clock_(&clock), options_(&options), cached_(&cached) {}

  Answer answer(std::vector<Introduction> all) {
    Answer answer;
    std::vector<std::string> machines;
    std::map<std::string, int> outlines;
    for (Introduction& one : all) {
      const auto [entry, is_new] = outlines.try_emplace(one.outline_digest, outlines.size());
      if (is_new) answer.senders.push_back(static_cast<int>(machines.size()));
      machines.push_back(one.machine);
      census_.outline_of.push_back(entry->second);
      census_.holdings.push_back(std::move(one.holdings));
    }
    hosts_ = elect_leaders(machines);
    limit_lanes(all);
    premises_ = premises(all, answer.senders);
    for (const auto& plan : *cached_) {
      const auto has_it = [&](const Introduction& one) {
        return std::ranges::count(one.cached, plan->token) > 0;
      };
      if (plan->premises == premises_ && std::ranges::all_of(all, has_it)) {
        return {plan->token, value_sizes(plan->value_sources, census_.holdings), {}};
      }
    }
    answer.token = clock_->random();
    return answer;
  }

  void plan(const std::vector<std::string>& outlines, CachedPlan& out) {
    for (const std::string& outline : outlines) {
      if (!outline.empty()) census_.outlines.push_back(wire::decode<Outline>(outline));
    }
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
  void limit_lanes(const std::vector<Introduction>& all) {
    std::map<int, int> ranks_on_host;
    for (const int host : hosts_) ++ranks_on_host[host];
    for (std::size_t rank = 0; rank < all.size(); ++rank) {
      const auto [per_host, per_rank] = all[rank].lanes;
      max_lanes_ =
          std::clamp(std::min(per_rank, per_host / ranks_on_host[hosts_[rank]]), 1, max_lanes_);
    }
  }

  [[nodiscard]] std::string premises(const std::vector<Introduction>& all,
                                     const std::vector<int>& senders) const {
    wire::Encoder out;
    out.put(
        Dims{max_lanes_, options_->piece_bytes, options_->block_bytes, options_->bytes_per_lane});
    out.put(std::pair(options_->lenient, options_->is_deduplicated));
    out.put(hosts_);
    out.put(census_.outline_of);
    for (const int rank : senders) out.put(all[rank].outline_digest);
    out.put(premises_of(census_.holdings));
    return out.take();
  }

  Clock* clock_;
  const SaveOptions* options_;
  const PlanCache::Plans* cached_;
  Census census_;
  std::vector<int> hosts_;
  int max_lanes_ = limits::kFilesPerRank;
  std::string premises_;
};

std::string digest_of(const std::string& bytes) {
  return concat(bytes.size(), "/", crc32(bytes_of(bytes)), "/", std::hash<std::string>{}(bytes));
}

std::shared_ptr<const CachedPlan> make_plan(Session& session, Planner& planner,
                                            const Answer& answer, std::string outline) {
  if (std::ranges::count(answer.senders, session.rank()) == 0) outline.clear();
  const auto plan = std::make_shared<CachedPlan>();
  plan->token = answer.token;
  auto [manifest, warnings] = session.exchange(outline, [&](const auto& all) {
    planner.plan(all, *plan);
    return std::pair(session.size() > 1 ? encode_manifest(plan->manifest) : "", plan->warnings);
  });
  if (session.rank() != 0) plan->manifest = decode_manifest(manifest);
  plan->warnings = std::move(warnings);
  return plan;
}

}  // namespace

Plan plan_save(Session& session, const Outline& outline, const Holdings& holdings, Lanes lanes,
               const SaveOptions& options) {
  std::string encoded = wire::encode(outline);
  const PlanCache::Plans cached = options.plans ? options.plans->all() : PlanCache::Plans{};
  Introduction introduction{options.machine, lanes, digest_of(encoded), holdings, {}};
  for (const auto& plan : cached) introduction.cached.push_back(plan->token);
  Planner planner(session.clock(), options, cached);
  const Answer answer =
      session.exchange(introduction, [&](auto all) { return planner.answer(std::move(all)); });

  const bool is_cached = answer.senders.empty();
  const auto plan = is_cached ? cached.at(std::ranges::find(introduction.cached, answer.token) -
                                          introduction.cached.begin())
                              : make_plan(session, planner, answer, std::move(encoded));
  if (options.plans) options.plans->use(plan);
  Plan result{std::make_shared<Manifest>(plan->manifest), plan->warnings};
  if (is_cached) resize_values(*result.manifest, answer.value_sizes);
  return result;
}

}  // namespace shardkeep
