#include "tools/joined_store.h"

#include <algorithm>
#include <set>

#include "formats/dcp/index_writer.h"
#include "formats/native/manifest_json.h"
#include "transfer/file_identity.h"

namespace shardkeep {
namespace {

/// A text that sorts higher for the better copy of a file: a whole manifest, a longer data file, or
/// the .metadata of a later save. Nothing for a foreign file, whose copies cannot be ranked.
std::optional<std::string> score_copy(Store& host_dir, const std::string& name) {
  const Listing kind = Listing::of(std::vector{name.substr(0, name.find('/'))});
  if (!kind.manifest_ids.empty()) {
    return is_whole_manifest(read_file(host_dir, name, limits::kManifestBytes).value_or("")) ? "1"
                                                                                             : "0";
  }
  if (!kind.data_ids.empty()) return to_hex(host_dir.open(name)->size(), 16);
  if (name != kDcpIndexName) return std::nullopt;
  const std::string head = read_file(host_dir, name, kDcpIndexHeadBytes).value_or("");
  if (is_stock_dcp_index(head)) return std::nullopt;
  return dcp_index_owner(head).value_or("");
}

[[noreturn]] void fail_for_two_checkpoints(const std::string& one, const std::string& other) {
  fail({.code = ErrorCode::Usage, .path = other}, one, " and ", other,
       " belong to different checkpoints, but several paths count as the hosts' ",
       "directories of one; pass one checkpoint at a time");
}

/// Throws unless each directory is blank or has some file of the newest save. A crash can keep the
/// manifest from a host, so its data is enough.
void require_one_save(const Stores& host_dirs, const std::vector<Listing>& listings) {
  const auto newest_of = [](const Listing& one) {
    return one.manifest_ids.empty() ? "" : one.manifest_ids.front();
  };
  const auto newest = std::ranges::max_element(listings, {}, newest_of);
  const std::string id = newest_of(*newest);
  for (std::size_t i = 0; i < host_dirs.size() && !id.empty(); ++i) {
    const Listing& one = listings[i];
    const bool is_blank = one.highest_id().empty() && one.stock_data.empty() &&
                          std::ranges::all_of(one.others, [](const std::string& name) {
                            return name.starts_with('.') || name == "lost+found";
                          });
    if (is_blank || newest_of(one) == id || std::ranges::count(one.data_ids, id) > 0) continue;
    fail_for_two_checkpoints(host_dirs[newest - listings.begin()]->path_of(""),
                             host_dirs[i]->path_of(""));
  }
}

}  // namespace

JoinedStore::JoinedStore(Stores host_dirs) : host_dirs_(std::move(host_dirs)) {
  if (host_dirs_.size() == 1) return;
  std::vector<Listing> listings;
  for (Store* host_dir : host_dirs_) {
    try {
      listings.push_back(list_checkpoint(*host_dir));
    } catch (const Error& error) {
      if (error.code() != ErrorCode::NotADirectory) throw;
      fail({.code = ErrorCode::Usage, .path = host_dir->path_of("")}, host_dir->path_of(""),
           " is a file, but several paths count as the hosts' directories of one ",
           "checkpoint; pass one checkpoint at a time, or the folder of a set of files");
    }
    if (!listings.back().exists)
      fail({.code = ErrorCode::Usage, .path = host_dir->path_of("")}, "there is no directory ",
           host_dir->path_of(""), "; check the path");
  }
  require_one_save(host_dirs_, listings);
}

std::string JoinedStore::path_of(const std::string& name) const {
  const Store* home = known_home(name);
  return (home == nullptr ? host_dirs_.front() : home)->path_of(name);
}

Store::Traits JoinedStore::traits() const {
  const auto remote = std::ranges::find_if(
      host_dirs_, [](const Store* host_dir) { return host_dir->traits().is_remote; });
  return (remote == host_dirs_.end() ? host_dirs_.front() : *remote)->traits();
}

std::string JoinedStore::stall_reason() {
  for (Store* host_dir : host_dirs_) {
    if (std::string stall_reason = host_dir->stall_reason(); !stall_reason.empty())
      return stall_reason;
  }
  return "";
}

std::optional<std::vector<std::string>> JoinedStore::list(const std::string& directory) {
  if (host_dirs_.size() == 1) return host_dirs_.front()->list(directory);
  bool exists = false;
  std::map<std::string, Stores> found;
  for (Store* host_dir : host_dirs_) {
    const auto names = host_dir->list(directory);
    if (!names) continue;
    exists = true;
    for (const std::string& name : *names) found[name].push_back(host_dir);
  }
  if (!exists) return std::nullopt;
  std::vector<std::string> names;
  const std::scoped_lock lock(mutex_);
  for (auto& [name, host_dirs] : found) {
    names.push_back(name);
    listed_in_[directory.empty() ? name : concat(directory, "/", name)] = std::move(host_dirs);
  }
  return names;
}

std::unique_ptr<FileReader> JoinedStore::open(const std::string& name) {
  Store* home = host_dirs_.size() == 1 ? host_dirs_.front() : known_home(name);
  return (home == nullptr ? find_home(name) : home)->open(name);
}

Store* JoinedStore::known_home(const std::string& name) const {
  const std::scoped_lock lock(mutex_);
  const auto home = homes_.find(name);
  return home == homes_.end() ? nullptr : home->second;
}

Store* JoinedStore::find_home(const std::string& name) {
  std::unique_lock lock(mutex_);
  Stores with_copy = listed_in_.contains(name) ? listed_in_.at(name) : host_dirs_;
  lock.unlock();
  std::erase_if(with_copy, [&](Store* host_dir) { return !open_if_present(*host_dir, name); });
  if (with_copy.empty()) return host_dirs_.front();
  Store* home = with_copy.front();
  for (Store* other : std::span(with_copy).subspan(1)) {
    const auto scores = std::pair(score_copy(*home, name), score_copy(*other, name));
    if (scores.first && scores.second) {
      if (scores.second > scores.first) home = other;
    } else if (sample_file(*home, name) != sample_file(*other, name) ||
               fingerprint_file(*home, name) != fingerprint_file(*other, name)) {
      fail_for_two_checkpoints(home->path_of(name), other->path_of(name));
    }
  }
  lock.lock();
  return homes_[name] = home;
}

}  // namespace shardkeep
