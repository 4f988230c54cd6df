#include "save/change_tracker.h"

#include <algorithm>
#include <climits>
#include <unordered_map>

namespace shardkeep {
namespace {

void set_bit(std::string& bits, std::size_t position) {
  char& byte = bits.at(position / CHAR_BIT);
  byte = static_cast<char>(static_cast<unsigned char>(byte) | (1U << (position % CHAR_BIT)));
}

bool has_bit(const std::string& bits, std::size_t position) {
  return (static_cast<unsigned char>(bits.at(position / CHAR_BIT)) &
          (1U << (position % CHAR_BIT))) != 0;
}

}  // namespace

Stability ChangeTracker::stability() const {
  const std::scoped_lock lock(mutex_);
  return stability_;
}

void ChangeTracker::observe(Session& session, const Manifest& manifest,
                            const std::vector<WrittenFile>& written) {
  const auto tracked = list_tracked_arrays(manifest, stability_.least_bytes);
  if (tracked.empty()) return;
  session.gather(compare(tracked, written), [&](const auto& by_rank) {
    decide(manifest, tracked, by_rank);
    return true;
  });
}

/// Compares this rank's pieces with those that it stored last, and remembers the new ones.
ChangeTracker::Comparison ChangeTracker::compare(const std::vector<TrackedArray>& tracked,
                                                 const std::vector<WrittenFile>& written) {
  std::unordered_map<int, std::size_t> position_of;
  for (std::size_t i = 0; i < tracked.size(); ++i) position_of[tracked[i].array] = i;
  const std::string no_bits(ceil_div(std::ssize(tracked), CHAR_BIT), '\0');
  Comparison comparison{.changed = no_bits, .unchanged = no_bits};
  const auto earlier = std::exchange(crcs_, {});
  for (const WrittenFile& file : written) {
    for (std::size_t i = 0; i < file.items.size(); ++i) {
      const PieceId id = file.items[i].id;
      const auto position = position_of.find(id.array);
      if (position == position_of.end()) continue;
      const std::pair piece(tracked[position->second].name, id.piece);
      crcs_[piece] = file.piece_crcs[i];
      const auto before = earlier.find(piece);
      if (before == earlier.end()) continue;
      set_bit(before->second == file.piece_crcs[i] ? comparison.unchanged : comparison.changed,
              position->second);
    }
  }
  return comparison;
}

/// On rank 0. A stable tensor that has changed is no longer stable. Adding a tensor means writing
/// all stable files anew. So unchanged tensors are added only once the bytes that were needlessly
/// written for them have reached the size of those files.
void ChangeTracker::decide(const Manifest& manifest, const std::vector<TrackedArray>& tracked,
                           const std::vector<Comparison>& by_rank) {
  const std::scoped_lock lock(mutex_);
  const auto earlier_streaks = std::exchange(streaks_, {});
  std::int64_t stable_bytes = 0;
  std::int64_t waiting_bytes = 0;
  std::int64_t wasted_bytes = 0;
  for (std::size_t i = 0; i < tracked.size(); ++i) {
    const auto& [array, name, bytes] = tracked[i];
    const auto any_has = [&](std::string Comparison::* bits) {
      return std::ranges::any_of(by_rank, [&](const auto& one) { return has_bit(one.*bits, i); });
    };
    const bool is_stable = array < manifest.stable_arrays;
    if (any_has(&Comparison::changed)) {
      if (is_stable || stability_.observed.contains(name)) stability_.observed[name] = false;
    } else if (is_stable) {
      stable_bytes += bytes;
    } else {
      const auto earlier = earlier_streaks.find(name);
      const std::int64_t streak = (earlier == earlier_streaks.end() ? 0 : earlier->second) +
                                  (any_has(&Comparison::unchanged) ? 1 : 0);
      if (streak == 0) continue;
      streaks_[name] = streak;
      waiting_bytes += bytes;
      wasted_bytes += streak * bytes;
    }
  }
  if (wasted_bytes < stable_bytes || !is_worth_separating(stable_bytes + waiting_bytes, tracked)) {
    return;
  }
  for (const auto& [name, streak] : streaks_) stability_.observed[name] = true;
}

}  // namespace shardkeep
