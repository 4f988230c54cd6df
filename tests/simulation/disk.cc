#include "disk.h"

#include <algorithm>
#include <functional>
#include <utility>

namespace shardkeep::simulation {

Inode* Inode::child(std::string_view name) const {
  const auto entry = entries_.find(name);
  return entry == entries_.end() ? nullptr : entry->second;
}

void Inode::write(std::size_t offset, std::string_view bytes) {
  bytes_.resize(std::max(bytes_.size(), offset + bytes.size()));
  bytes_.replace(offset, bytes.size(), bytes);
  synced_bytes_ = std::min(synced_bytes_, offset);
}

void Inode::Change::apply(Entries& entries) const {
  entries.erase(removed);
  if (!added.empty()) entries[added] = inode;
}

void Inode::relink(std::string removed, std::string added, Inode* inode) {
  unsynced_.push_back({std::move(removed), std::move(added), inode});
  unsynced_.back().apply(entries_);
}

void Inode::sync() {
  synced_bytes_ = bytes_.size();
  for (const Change& change : unsynced_) change.apply(synced_entries_);
  unsynced_.clear();
}

void Inode::cut_power(Dice& dice, Counters& counters) {
  if (synced_bytes_ < bytes_.size() && !dice.one_in(4)) {
    counters.count(Event::TornFile);
    tear(dice);
  }
  bool has_dropped = false;
  for (const Change& change : std::exchange(unsynced_, {})) {
    if (dice.one_in(2)) {
      counters.count(Event::DroppedName);
      has_dropped = true;
      continue;
    }
    if (has_dropped) counters.count(Event::ReorderedName);
    change.apply(synced_entries_);
  }
  entries_ = synced_entries_;
  synced_bytes_ = bytes_.size();
}

/// The file may end anywhere, and each sector may be written, zero or garbage.
void Inode::tear(Dice& dice) {
  constexpr std::size_t kSectorBytes = 128;  // as small as the files are
  if (dice.one_in(2)) {
    const auto unsynced = static_cast<std::int64_t>(bytes_.size() - synced_bytes_);
    bytes_.resize(synced_bytes_ + (dice.one_in(2) ? 0 : dice.below(unsynced)));
  }
  for (std::size_t at = synced_bytes_; at < bytes_.size(); at += kSectorBytes) {
    if (!dice.one_in(3)) continue;
    const std::size_t length = std::min(kSectorBytes, bytes_.size() - at);
    bytes_.replace(at, length, length, dice.one_in(2) ? '\0' : static_cast<char>(dice.bits()));
  }
}

Inode* Disk::find(std::string_view path) {
  Inode* inode = &inodes_.front();
  while (inode != nullptr && path.size() > 1) {
    const std::size_t end = std::min(path.find('/', 1), path.size());
    inode = inode->child(path.substr(1, end - 1));
    path.remove_prefix(end);
  }
  return inode;
}

bool Disk::is_full() const {
  const std::function<int(const Inode&)> saves_in = [&](const Inode& directory) {
    int count = 0;
    for (const auto& [name, inode] : directory.entries()) {
      count += name.starts_with("data.") && !inode->entries().empty() ? 1 : saves_in(*inode);
    }
    return count;
  };
  return room > 0 && saves_in(inodes_.front()) > room;
}

}  // namespace shardkeep::simulation
