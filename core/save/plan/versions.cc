#include "save/plan/versions.h"

#include <algorithm>
#include <map>

namespace shardkeep {
namespace {

/// The bytes of a shard, by their fingerprint. No fingerprint stands for the bytes that all holders
/// of the shard are known to agree on.
using Content = std::optional<Fingerprint>;
/// Shards, each as the number of its box among the tensor's distinct boxes, and its content.
using Shards = std::vector<std::pair<int, Content>>;

/// Returns the distinct contents of each of the holder's boxes, in the order of its devices.
std::vector<std::vector<Content>> contents_by_box(const TensorHolder& holder) {
  std::vector<std::vector<Content>> contents(holder.boxes.size());
  for (const auto& [box, fingerprint] : *holder.fingerprints)
    contents.at(box).emplace_back(fingerprint);
  for (std::vector<Content>& one : contents) {
    if (one.empty()) one.emplace_back();
  }
  return contents;
}

/// Works in two passes. add() sorts the holders into replicas by their boxes alone. finish() then
/// has each replica join a version that has no other content for any of its boxes.
class VersionSorter {
 public:
  /// Puts each local replica of a holder into the first replica that lacks all its boxes.
  void add(const TensorHolder& holder) {
    const auto contents = contents_by_box(holder);
    std::size_t local_replicas = 1;
    for (const auto& one : contents) local_replicas = std::max(local_replicas, one.size());
    for (std::size_t index = 0; index < local_replicas; ++index) {
      Member member{.holder = &holder, .index = static_cast<int>(index), .shards = {}};
      std::size_t replica = 0;
      for (std::size_t box = 0; box < contents.size(); ++box) {
        const Content& content = contents[box][index < contents[box].size() ? index : 0];
        member.shards.emplace_back(note_box(holder, box, content, index == 0), content);
        replica = std::max(replica, boxes_[member.shards.back().first].next_replica);
      }
      for (const auto& shard : member.shards) boxes_[shard.first].next_replica = replica + 1;
      if (replica == replicas_.size()) replicas_.emplace_back();
      replicas_[replica].push_back(std::move(member));
    }
  }

  /// Forms the versions, and completes each with lent shards.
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
    /// See LocalReplica.
    int index;
    Shards shards;
  };

  /// One of the tensor's distinct boxes.
  struct KnownBox {
    const Box* box;
    /// What the lowest holder has in the box, which is lent to versions that lack it.
    Content content;
    std::int64_t opaque_bytes;
    /// The ranks whose first local replica has that content.
    Ranks lenders = {};
    /// No version before this one lacks the box.
    std::size_t first_vacancy = 0;
    /// No replica from this one on has the box.
    std::size_t next_replica = 0;
  };

  /// Returns the size of a shard's pickle, or 0 if it is not opaque. The fingerprint's size is
  /// preferred, since local replicas may differ in it.
  static std::int64_t opaque_size(const TensorHolder& holder, std::size_t box,
                                  const Content& content) {
    const std::int64_t bytes = holder.opaque_bytes == nullptr ? 0 : holder.opaque_bytes->at(box);
    return bytes > 0 && content ? content->bytes : bytes;
  }

  /// Records that a holder has this content in its box at `position`. Returns the box's number.
  int note_box(const TensorHolder& holder, std::size_t position, const Content& content,
               bool is_first_local_replica) {
    const Box& box = holder.boxes[position];
    const auto [entry, is_new] = numbers_.try_emplace(box, boxes_.size());
    if (is_new)
      boxes_.push_back({.box = &box,
                        .content = content,
                        .opaque_bytes = opaque_size(holder, position, content)});
    KnownBox& known = boxes_[entry->second];
    if (is_first_local_replica && known.content == content) known.lenders.push_back(holder.rank);
    return entry->second;
  }

  /// Returns whether a version has no other content for any of these shards. The number after the
  /// last version stands for a new one, which always fits.
  [[nodiscard]] bool fits(const Shards& shards, std::size_t version) const {
    return version == versions_.size() || std::ranges::all_of(shards, [&](const auto& shard) {
             const auto taken = contents_[version].find(shard.first);
             return taken == contents_[version].end() || taken->second == shard.second;
           });
  }

  /// Returns the version for a replica's shards: the one that has its first shard already if the
  /// others fit too, and otherwise the first that lacks that box and fits.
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

  /// Adds a replica to its version. Equal replicas get the same one.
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
    if (member.index > 0) version.later_replicas.emplace_back(holder.rank, member.index);
    for (std::size_t i = 0; i < member.shards.size(); ++i) {
      const Box& box = holder.boxes[i];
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
  /// The version that a replica with these shards has joined.
  std::map<Shards, std::size_t> chosen_;
  /// The first version to get this shard.
  std::map<Shards::value_type, std::size_t> first_with_;
};

}  // namespace

std::vector<TensorVersion> split_into_versions(const std::vector<TensorHolder>& holders) {
  VersionSorter sorter;
  for (const TensorHolder& holder : holders) sorter.add(holder);
  return sorter.finish();
}

}  // namespace shardkeep
