#include "save/open_directory.h"

#include <algorithm>
#include <set>

#include "base/advice.h"
#include "directory/contents.h"
#include "directory/leaders.h"
#include "save/reclaim.h"
#include "save/write_data.h"
#include "store/file_mode.h"

namespace shardkeep {
namespace {

/// What rank 0 decides from the Predecessors of all leaders, and tells every rank.
struct DirectoryPlan {
  /// The id of the new save.
  std::string id = {};
  std::vector<std::string> stock_indexes = {};
  int copies = 1;
  Reclaim reclaim = {};
  std::string model_file = {};
  /// See Predecessors::mode.
  int mode = FileMode::kOpenToAll;

  static auto fields(auto& self) {
    return std::tie(self.id, self.stock_indexes, self.copies, self.reclaim, self.model_file,
                    self.mode);
  }
};

/// Joins what the leaders have found. The new save id, which is `proposed_id` if that will do,
/// sorts above every id in any directory, because a load takes the highest: a slow clock must not
/// hide the new checkpoint.
DirectoryPlan plan_directory(const std::vector<Predecessors>& by_rank,
                             const std::string& proposed_id, Clock& clock) {
  DirectoryPlan plan;
  std::string highest;
  std::set<std::string> stock_indexes;
  std::vector<Leftovers> leftovers;
  for (const Predecessors& found : by_rank) {
    highest = std::max(highest, found.highest_id);
    stock_indexes.insert(found.stock_indexes.begin(), found.stock_indexes.end());
    leftovers.push_back(found.leftovers);
    plan.model_file = std::max(plan.model_file, found.model_file);
    plan.mode &= found.mode;
  }
  plan.id = proposed_id > highest ? proposed_id
                                  : make_save_id(highest, clock.unix_time(), clock.random());
  plan.stock_indexes.assign(stock_indexes.begin(), stock_indexes.end());
  plan.reclaim = Reclaim::of(leftovers);
  return plan;
}

/// On a leader: creates the directory durably, and returns what it holds.
Predecessors create_and_scan(Store& store) {
  store.make_directory("");
  Predecessors found = Predecessors::in(store);
  // Whoever created the parent directories may have been killed before syncing them. Any save that
  // has got as far as writing here has synced them already.
  if (found.highest_id.empty()) store.sync_ancestors();
  return found;
}

}  // namespace

Store& open_directory(Session& session, Store& store, const OpenOptions& options,
                      Manifest& manifest, Commit& commit) {
  session.enter("opening the directory");
  if (store.identity().empty()) store.make_directory("");
  commit.is_leader = Leadership::elect(session, store).is_leader;
  const Predecessors found = commit.is_leader ? create_and_scan(store) : Predecessors{};
  commit.stock_data = found.stock_data;

  DirectoryPlan plan = session.gather(found, [&](const std::vector<Predecessors>& by_rank) {
    DirectoryPlan decided = plan_directory(by_rank, options.proposed_id, session.clock());
    decided.copies = options.copies;
    // The draft must exist before any other rank knows the id, and so before any data does.
    commit.manifest.id = decided.id;
    commit.draft = open_draft(store, decided.id);
    session.on_failure([&store, id = decided.id] { discard_draft(store, id); });
    if (commit.draft) FileMode{.source = decided.mode}.apply(store, scratch_name(decided.id));
    // A bucket never runs out of room, and has no drafts with which to stop a running save.
    if (store.traits().is_bucket) decided.reclaim = {};
    return decided;
  });

  commit.manifest.id = manifest.id = plan.id;
  manifest.replaces = std::move(plan.stock_indexes);
  manifest.copies = plan.copies;
  if (!plan.model_file.empty() && options.warns_of_model) {
    session.warn(
        {concat("the folder also holds ", plan.model_file, advice(Advice::PreferOnLoad, ", so "))});
  }
  discard_on_failure(session, store, plan.id, /*files=*/{});
  reclaim_room(session, store, plan.reclaim, commit.is_leader, plan.id);

  const auto restricted = std::make_shared<ModeSettingStore>(store, FileMode{.source = plan.mode});
  session.keep_alive(restricted);
  return *restricted;
}

void discard_on_failure(Session& session, Store& store, const std::string& id,
                        std::vector<int> files) {
  session.on_failure([&store, id, files = std::move(files), rank = session.rank()] {
    discard_data(store, id, files);
    if (rank == 0) discard_draft(store, id);
  });
}

}  // namespace shardkeep
