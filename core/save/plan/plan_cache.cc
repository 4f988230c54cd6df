#include "save/plan/plan_cache.h"

#include <map>
#include <memory_resource>
#include <unordered_map>

#include "base/limits.h"
#include "base/wire.h"

namespace shardkeep {

std::string cache_key_of(const GatheredState& gathered) {
  wire::Encoder cache_key;
  cache_key.put(gathered.shares);
  cache_key.put(gathered.patterns);
  cache_key.put(gathered.boxes_of);
  for (const GatheredState::Section& section : gathered.sections) {
    cache_key.put(section.tree);
    cache_key.put(section.ranks);
    cache_key.put(section.hashes);
  }
  // Each fingerprint is replaced by the order of its first appearance, which keeps just equality.
  const auto hash = [](const Fingerprint& fingerprint) { return fingerprint.low; };
  std::pmr::monotonic_buffer_resource arena;
  std::pmr::unordered_map<Fingerprint, std::size_t, decltype(hash)> labels(&arena);
  for (const SectionHashes& one : gathered.hashes) {
    cache_key.put(one.opaque_bytes);
    for (const BoxFingerprints& fingerprints : one.fingerprints) {
      const bool is_compared = gathered.world_size() > 1 || fingerprints.size() > 1;
      cache_key.put(fingerprints.size());
      for (const auto& [box, fingerprint] : fingerprints) {
        cache_key.put(box);
        cache_key.put(is_compared ? labels.try_emplace(fingerprint, labels.size()).first->second
                                  : 0);
        // Replicas of a tensor subclass are pickles, whose sizes are part of the plan.
        if (fingerprints.size() > 1) cache_key.put(fingerprint.bytes);
      }
    }
  }
  return cache_key.take();
}

SizeRuns value_sizes(const std::vector<ValueSource>& sources, const GatheredState& gathered) {
  SizeRuns runs;
  for (const auto& [hashes, array] : sources) {
    const std::int64_t size = gathered.hashes.at(hashes).fingerprints.at(array).at(0).second.bytes;
    if (runs.empty() || runs.back().first != size) runs.emplace_back(size, 0);
    ++runs.back().second;
  }
  return runs;
}

void resize_values(Manifest& manifest, const SizeRuns& runs) {
  std::map<Layout, int> added;
  std::size_t run = 0;
  int taken = 0;  // of that run
  for (Array& array : manifest.arrays) {
    if (!array.is_value) continue;
    const Dims shape{runs.at(run).first};
    if (++taken == runs[run].second) {
      ++run;
      taken = 0;
    }
    if (manifest.layouts[array.layout].shape == shape) continue;
    const auto [entry, is_new] = added.try_emplace(
        Layout::whole(shape, static_cast<int>(manifest.layouts[array.layout].holders[0])),
        manifest.layouts.size());
    if (is_new) manifest.layouts.push_back(entry->first);
    array.layout = entry->second;
  }
}

PlanCache::Plans PlanCache::all() {
  const std::scoped_lock lock(mutex_);
  return plans_;
}

void PlanCache::use(const std::shared_ptr<const CachedPlan>& plan) {
  const std::scoped_lock lock(mutex_);
  std::erase(plans_, plan);
  plans_.insert(plans_.begin(), plan);
  if (plans_.size() > limits::kCachedPlans) plans_.pop_back();
}

}  // namespace shardkeep
