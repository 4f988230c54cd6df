// The protocol, and the reasons for its order, are atop reclaim.h.
#include "save/reclaim.h"

#include <algorithm>
#include <functional>
#include <set>

#include "base/contains.h"
#include "base/error.h"
#include "formats/dcp/index_writer.h"
#include "formats/native/manifest_json.h"
#include "formats/whole_files.h"
#include "save/commit.h"

namespace shardkeep {
namespace {

using Ids = std::vector<std::string>;

/// Collective. Runs `work` on rank 0, and then on the other leaders. The leaders that share rank
/// 0's directory find the work done, and so do not race each other at it.
void by_rank_0_first(Session& session, bool is_leader, const std::function<void()>& work) {
  if (session.rank() == 0) work();
  session.barrier();
  if (session.rank() != 0 && is_leader) work();
  session.barrier();
}

/// Collective. Deletes the drafts of these saves, and returns those that had committed on no host
/// by then. No commit can follow for them.
Ids rule_out_commits(Session& session, Store& store, const Ids& ids, bool is_leader) {
  Ids committed;
  if (is_leader) {
    for (const std::string& id : ids) discard_draft(store, id);
    store.sync("");
    const Listing listing = list_checkpoint(store);
    committed = listing.manifest_ids;
    committed.push_back(DcpIndexes::read(store, listing).save_id);
  }
  return session.gather(committed, [&](const auto& by_rank) {
    Ids dead = ids;
    for (const Ids& some : by_rank) {
      std::erase_if(dead, [&](const std::string& id) { return contains(some, id); });
    }
    return dead;
  });
}

/// Collective. Deletes the data of those among these saves that have not committed.
void discard_uncommitted(Session& session, Store& store, const Ids& ids, bool is_leader) {
  const Ids dead = rule_out_commits(session, store, ids, is_leader);
  by_rank_0_first(session, is_leader, [&] {
    // What cannot be deleted now is tried again after the commit, with a warning.
    for (const std::string& id : dead) succeeds([&] { remove_data_directory(store, id); });
  });
}

}  // namespace

bool finish_commit(Session& session, Store& store, const std::string& id, bool is_leader) {
  const std::string local = is_leader ? read_manifest_file(store, id).value_or("") : "";
  const std::string text = session.gather(local, [](const auto& copies) {
    const auto whole = std::ranges::find_if(copies, is_whole_manifest);
    return whole == copies.end() ? "" : *whole;
  });
  Manifest manifest;
  if (!succeeds([&] { manifest = decode_manifest(text); })) return false;

  Commit commit{.manifest = {.id = id, .text = text},
                .dcp_index = [&] { return build_dcp_index(manifest).pickle; },
                .is_leader = is_leader};
  // An index of stock DCP's that the manifest does not list as replaced was written after it. Such
  // a directory holds somebody's newer checkpoint, and is left as it is.
  bool has_newer_stock_index = false;
  by_rank_0_first(session, is_leader, [&] {
    for (const auto& [name, fingerprint] : DcpIndexes::read(store, list_checkpoint(store)).stock) {
      has_newer_stock_index |= !is_replaced_index(manifest, fingerprint);
    }
    store.make_directory("");
    if (!has_newer_stock_index) adopt_commit(session, store, commit);
  });
  by_rank_0_first(session, is_leader, [&] {
    const Listing listing = list_checkpoint(store);
    if (!manifest.replaces.empty()) commit.stock_data = listing.stock_data;
    if (!has_newer_stock_index) remove_earlier(store, listing, commit);
  });
  return true;
}

Reclaim Reclaim::of(const std::vector<Leftovers>& by_rank) {
  std::set<std::string> uncommitted;
  std::string last_commit;
  for (const Leftovers& one : by_rank) {
    uncommitted.insert(one.uncommitted.begin(), one.uncommitted.end());
    last_commit = std::max(last_commit, one.last_commit);
  }
  // The last commit is unfinished if its marker remains, or some directory has only an older one.
  const bool is_interrupted = std::ranges::any_of(by_rank, [&](const Leftovers& one) {
    const bool is_behind = !one.last_commit.empty() && one.last_commit < last_commit;
    return is_behind || one.is_cleanup_due;
  });
  return {.uncommitted = Ids(uncommitted.begin(), uncommitted.end()),
          .interrupted = is_interrupted ? last_commit : ""};
}

void reclaim_room(Session& session, Store& store, const Reclaim& reclaim, bool is_leader,
                  const std::string& id) {
  session.enter("clearing away an interrupted save");
  if (!reclaim.uncommitted.empty()) {
    // A save that is still running will find its files gone. The new save's data directory shows it
    // the reason, on every host.
    if (is_leader && !id.empty()) store.make_directory(data_directory(id));
    discard_uncommitted(session, store, reclaim.uncommitted, is_leader);
  }
  if (!reclaim.interrupted.empty()) finish_commit(session, store, reclaim.interrupted, is_leader);
}

void reclaim_directory(Session& session, Store& store, bool is_leader,
                       const std::function<bool(const std::string&)>& may_go) {
  Leftovers found = is_leader ? Predecessors::in(store).leftovers : Leftovers{};
  std::erase_if(found.uncommitted, std::not_fn(may_go));
  reclaim_room(session, store, session.gather(found, Reclaim::of), is_leader, /*id=*/"");
  if (is_leader) succeeds([&] { store.remove_directory(""); });
}

}  // namespace shardkeep
