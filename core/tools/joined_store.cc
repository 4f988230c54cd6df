#include "tools/joined_store.h"

#include <algorithm>
#include <set>

#include "formats/dcp/index_writer.h"
#include "formats/native/manifest_json.h"
#include "transfer/file_identity.h"

namespace shardkeep {
namespace {

/// Higher for the better copy. Nothing for a foreign file, whose copies cannot be ranked.
std::optional<std::string> merit_of(Store& part, const std::string& name) {
  const Listing kind = Listing::of(std::vector{name.substr(0, name.find('/'))});
  if (!kind.manifest_ids.empty()) {
    return is_whole_manifest(read_file(part, name, limits::kManifestBytes).value_or("")) ? "1"
                                                                                         : "0";
  }
  if (!kind.data_ids.empty()) return to_hex(part.open(name)->size(), 16);
  if (name != kDcpIndexName) return std::nullopt;
  const std::string head = read_file(part, name, kDcpIndexHeadBytes).value_or("");
  if (is_stock_dcp_index(head)) return std::nullopt;
  return dcp_index_owner(head).value_or("");
}

[[noreturn]] void fail_for_strangers(const std::string& one, const std::string& other) {
  fail(one, " and ", other,
       " belong to different checkpoints, but several paths count as the hosts' ",
       "directories of one; pass one checkpoint at a time");
}

/// A part may lag behind the newest commit, but if it holds anything, it has some of that save.
void require_one_save(const Stores& parts, const std::vector<Listing>& listings) {
  const auto newest_of = [](const Listing& one) {
    return one.manifest_ids.empty() ? "" : one.manifest_ids.front();
  };
  const auto newest = std::ranges::max_element(listings, {}, newest_of);
  const std::string id = newest_of(*newest);
  for (std::size_t i = 0; i < parts.size() && !id.empty(); ++i) {
    const Listing& one = listings[i];
    const bool is_blank = one.highest_id().empty() && one.stock_data.empty() &&
                          std::ranges::all_of(one.others, [](const std::string& name) {
                            return name.starts_with('.') || name == "lost+found";
                          });
    if (is_blank || newest_of(one) == id || std::ranges::count(one.data_ids, id) > 0) continue;
    fail_for_strangers(parts[newest - listings.begin()]->path_of(""), parts[i]->path_of(""));
  }
}

}  // namespace

JoinedStore::JoinedStore(Stores parts) : parts_(std::move(parts)) {
  if (parts_.size() == 1) return;
  std::vector<Listing> listings;
  for (Store* part : parts_) {
    try {
      listings.push_back(list_checkpoint(*part));
    } catch (const Error& error) {
      if (error.code() != ErrorCode::NotADirectory) throw;
      fail(part->path_of(""),
           " is a file, but several paths count as the hosts' directories of one ",
           "checkpoint; pass one checkpoint at a time, or the folder of a set of files");
    }
    if (!listings.back().exists)
      fail("there is no directory ", part->path_of(""), "; check the path");
  }
  require_one_save(parts_, listings);
}

std::string JoinedStore::path_of(const std::string& name) const {
  const Store* home = known_home(name);
  return (home == nullptr ? parts_.front() : home)->path_of(name);
}

Store::Traits JoinedStore::traits() const {
  const auto remote =
      std::ranges::find_if(parts_, [](const Store* part) { return part->traits().is_remote; });
  return (remote == parts_.end() ? parts_.front() : *remote)->traits();
}

std::string JoinedStore::stall_reason() {
  for (Store* part : parts_) {
    if (std::string stall_reason = part->stall_reason(); !stall_reason.empty()) return stall_reason;
  }
  return "";
}

std::optional<std::vector<std::string>> JoinedStore::list(const std::string& directory) {
  if (parts_.size() == 1) return parts_.front()->list(directory);
  bool exists = false;
  std::map<std::string, Stores> found;
  for (Store* part : parts_) {
    const auto names = part->list(directory);
    if (!names) continue;
    exists = true;
    for (const std::string& name : *names) found[name].push_back(part);
  }
  if (!exists) return std::nullopt;
  std::vector<std::string> names;
  const std::scoped_lock lock(mutex_);
  for (auto& [name, parts] : found) {
    names.push_back(name);
    listed_in_[directory.empty() ? name : concat(directory, "/", name)] = std::move(parts);
  }
  return names;
}

std::unique_ptr<FileReader> JoinedStore::open(const std::string& name) {
  Store* home = parts_.size() == 1 ? parts_.front() : known_home(name);
  return (home == nullptr ? find_home(name) : home)->open(name);
}

Store* JoinedStore::known_home(const std::string& name) const {
  const std::scoped_lock lock(mutex_);
  const auto home = homes_.find(name);
  return home == homes_.end() ? nullptr : home->second;
}

Store* JoinedStore::find_home(const std::string& name) {
  std::unique_lock lock(mutex_);
  Stores holders = listed_in_.contains(name) ? listed_in_.at(name) : parts_;
  lock.unlock();
  std::erase_if(holders, [&](Store* part) { return !open_if_present(*part, name); });
  if (holders.empty()) return parts_.front();
  Store* home = holders.front();
  for (Store* other : std::span(holders).subspan(1)) {
    const auto merits = std::pair(merit_of(*home, name), merit_of(*other, name));
    if (merits.first && merits.second) {
      if (merits.second > merits.first) home = other;
    } else if (sample_file(*home, name) != sample_file(*other, name) ||
               fingerprint_file(*home, name) != fingerprint_file(*other, name)) {
      fail_for_strangers(home->path_of(name), other->path_of(name));
    }
  }
  lock.lock();
  return homes_[name] = home;
}

}  // namespace shardkeep
