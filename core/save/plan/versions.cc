#include "save/plan/versions.h"

#include <algorithm>
#include <map>

namespace shardkeep {
namespace {

/// What a shard holds. Nothing stands for what all its holders are known to agree on.
using Content = std::optional<Fingerprint>;
/// Shards by their number among the tensor's distinct boxes.
using Shards = std::vector<std::pair<int, Content>>;

/// Each of the holder's boxes, with its distinct contents in the order of the holder's devices.
std::vector<std::vector<Content>> contents_by_box(const TensorHolder& holder) {
  std::vector<std::vector<Content>> contents(holder.boxes->size());
  for (const auto& [box, print] : *holder.fingerprints) contents.at(box).emplace_back(print);
  for (std::vector<Content>& one : contents) {
    if (one.empty()) one.emplace_back();
  }
  return contents;
}

/// Sorts holders into replicas by their boxes alone. Each replica then joins the first version that
/// has no other content for any of its boxes.
class VersionSorter {
 public:
  void add(const TensorHolder& holder) {
    const auto contents = contents_by_box(holder);
    std::size_t copies = 1;
    for (const auto& one : contents) copies = std::max(copies, one.size());
    for (std::size_t copy = 0; copy < copies; ++copy) {
      Member member{&holder, static_cast<int>(copy), {}};
      std::size_t replica = 0;
      for (std::size_t box = 0; box < contents.size(); ++box) {
        const Content& content = contents[box][copy < contents[box].size() ? copy : 0];
        member.shards.emplace_back(note_box(holder, box, content, copy == 0), content);
        replica = std::max(replica, boxes_[member.shards.back().first].next_replica);
      }
      for (const auto& shard : member.shards) boxes_[shard.first].next_replica = replica + 1;
      if (replica == replicas_.size()) replicas_.emplace_back();
      replicas_[replica].push_back(std::move(member));
    }
  }

  std::vector<TensorVersion> finish() {
    for (const std::vector<Member>& replica : replicas_) join(replica);
    for (std::size_t version = 0; version < versions_.size(); ++version) {
      for (int number = 0; number < std::ssize(boxes_); ++number) {
        if (contents_[version].contains(number)) continue;
        const KnownBox& lent = boxes_[number];
        for (const int rank : lent.lenders) versions_[version].held.emplace_back(lent.box, rank);
        if (lent.opaque_bytes > 0) versions_[version].opaque.emplace(*lent.box, lent.opaque_bytes);
      }
      std::ranges::sort(versions_[version].ranks);
      std::ranges::sort(versions_[version].held, {}, &HeldBox::second);
    }
    return std::move(versions_);
  }

 private:
  /// What one rank has of a replica.
  struct Member {
    const TensorHolder* holder;
    int copy;
    Shards shards;
  };

  struct KnownBox {
    const Box* box;
    // The lowest holder's replica, and all the ranks that have the same as their first:
    Content content;
    std::int64_t opaque_bytes;
    Ranks lenders = {};
    /// No version before this one lacks the box.
    std::size_t first_vacancy = 0;
    /// No replica from this one on has it.
    std::size_t next_replica = 0;
  };

  static std::int64_t opaque_size(const TensorHolder& holder, std::size_t box,
                                  const Content& content) {
    const std::int64_t bytes = holder.opaque_bytes == nullptr ? 0 : holder.opaque_bytes->at(box);
    return bytes > 0 && content ? content->bytes : bytes;
  }

  /// Returns the box's number.
  int note_box(const TensorHolder& holder, std::size_t position, const Content& content,
               bool is_first_copy) {
    const Box& box = (*holder.boxes)[position];
    const auto [entry, is_new] = numbers_.try_emplace(box, boxes_.size());
    if (is_new) boxes_.push_back({&box, content, opaque_size(holder, position, content)});
    KnownBox& known = boxes_[entry->second];
    if (is_first_copy && known.content == content) known.lenders.push_back(holder.rank);
    return entry->second;
  }

  [[nodiscard]] bool fits(const Shards& shards, std::size_t version) const {
    return version == versions_.size() || std::ranges::all_of(shards, [&](const auto& shard) {
             const auto taken = contents_[version].find(shard.first);
             return taken == contents_[version].end() || taken->second == shard.second;
           });
  }

  std::size_t choose(const Shards& shards) {
    if (shards.empty()) return 0;
    const auto alike = first_with_.find(shards.front());
    if (alike != first_with_.end() && fits(shards, alike->second)) return alike->second;
    const int box = shards.front().first;
    std::size_t& vacancy = boxes_[box].first_vacancy;
    while (vacancy < versions_.size() && contents_[vacancy].contains(box)) ++vacancy;
    std::size_t version = vacancy;
    while (!fits(shards, version)) ++version;
    return version;
  }

  void join(const std::vector<Member>& replica) {
    Shards shards;
    for (const Member& member : replica) {
      shards.insert(shards.end(), member.shards.begin(), member.shards.end());
    }
    std::ranges::sort(shards);
    const auto [chosen, is_new] = chosen_.try_emplace(shards, 0);
    if (is_new) chosen->second = choose(shards);
    const std::size_t number = chosen->second;
    if (number == versions_.size()) {
      versions_.emplace_back();
      contents_.emplace_back();
    }
    for (const auto& shard : shards) {
      contents_[number].insert(shard);
      first_with_.emplace(shard, number);
    }
    for (const Member& member : replica) add_to(versions_[number], member);
  }

  static void add_to(TensorVersion& version, const Member& member) {
    const TensorHolder& holder = *member.holder;
    version.ranks.push_back(holder.rank);
    if (member.copy > 0) version.later_copies.emplace_back(holder.rank, member.copy);
    for (std::size_t i = 0; i < member.shards.size(); ++i) {
      const Box& box = (*holder.boxes)[i];
      version.held.emplace_back(&box, holder.rank);
      const std::int64_t bytes = opaque_size(holder, i, member.shards[i].second);
      if (bytes > 0) version.opaque.emplace(box, bytes);
    }
  }

  std::map<Box, int> numbers_;
  std::vector<KnownBox> boxes_;
  std::vector<std::vector<Member>> replicas_;
  std::vector<TensorVersion> versions_;
  std::vector<std::map<int, Content>> contents_;  // of each version, by box
  // Versions, by the shards of a replica that joined one, and by the first to have a single shard:
  std::map<Shards, std::size_t> chosen_;
  std::map<Shards::value_type, std::size_t> first_with_;
};

}  // namespace

std::vector<TensorVersion> split_into_versions(const std::vector<TensorHolder>& holders) {
  VersionSorter sorter;
  for (const TensorHolder& holder : holders) sorter.add(holder);
  return sorter.finish();
}

}  // namespace shardkeep
