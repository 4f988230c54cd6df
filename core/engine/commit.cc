#include "engine/commit.h"

#include <algorithm>

#include "base/error.h"
#include "format/dcp_index.h"
#include "format/manifest_json.h"

namespace shardkeep {
namespace {

[[noreturn]] void fail_for_successor(const std::string& id) {
  fail("another job saved to this path at the same time, and its checkpoint (", manifest_name(id),
       ") stands; give each job a path of its own");
}

void write_manifest(const Session& session, Store& store, const StoredManifest& manifest) {
  const std::string name = manifest_name(manifest.id);
  try {
    write_file(store, name, bytes_of(manifest.text));
  } catch (const Error& error) {
    if (error.cause() != Cause::AlreadyExists) throw;
    // The name is this save's alone: a host that shares the directory is writing the same bytes.
    session.wait_until([&] {
      require_no_successor(store, manifest.id);  // which would have deleted them
      return read_file(store, name, limits::kManifestBytes) == manifest.text;
    });
    sync_manifest(store, manifest.id);
  }
}

void write_dcp_index(Store& store, const std::string& scratch_id, const std::string& pickle) {
  for (int attempt = 1;; ++attempt) {
    try {
      store.replace(kDcpIndexName, scratch_name(scratch_id), bytes_of(pickle));
      return;
    } catch (const Error& error) {
      // A bucket seems to have kept the wrong size if another job's index has just followed ours.
      if (error.cause() != Cause::Damaged || attempt == limits::kSurveyAttempts) throw;
      store.remove(scratch_name(scratch_id));
    }
  }
}

/// A job that lost a race may just have put its .metadata over the winner's, so it puts that back.
void restore_dcp_index(const Session& session, Store& store, StoredManifest winner) {
  for (int attempt = 0; attempt < limits::kSurveyAttempts; ++attempt) {
    const Manifest manifest = decode_manifest(winner.text);
    sync_manifest(store, winner.id);
    // The scratch name sorts above the winner, whose clean-up therefore spares it.
    write_dcp_index(store, make_save_id(winner.id, {}, session.clock().random()),
                    build_dcp_index(manifest).pickle);
    auto next = find_successor(store, winner.id);
    if (!next) return;
    winner = std::move(*next);
  }
}

std::vector<std::string> remove_earlier(Store& store, const Listing& listing,
                                        const Commit& commit) {
  std::vector<std::string> warnings;
  bool is_ailing = false;  // then every further attempt would be slow to fail
  const auto attempt = [&](const std::function<void()>& removal) {
    if (is_ailing) return false;
    try {
      removal();
      return true;
    } catch (const Error& error) {
      warnings.push_back(concat("the checkpoint is saved, but old files remain: ", error.what()));
      is_ailing = error.cause() == Cause::Transient;
      return false;
    }
  };
  const std::string& id = commit.manifest.id;
  std::vector<std::string> still_listed;  // a manifest must never outlive its data
  for (const std::string& old : listing.manifest_ids) {
    if (old < id && !attempt([&] { remove_manifest(store, old); })) still_listed.push_back(old);
  }
  for (const std::string& old : listing.data_ids) {
    if (old < id && std::ranges::count(still_listed, old) == 0) {
      attempt([&] { remove_data_directory(store, old); });
    }
  }
  for (const std::string& old : listing.scratch_ids) {
    if (old < id) attempt([&] { store.remove(scratch_name(old)); });
  }
  attempt([&] {
    for_each_request(store, commit.stock_data.size(),
                     [&](std::size_t i) { store.remove(commit.stock_data[i]); });
  });
  return warnings;
}

/// Returns whether this rank wrote the manifest.
bool publish(Session& session, Store& store, const Commit& commit) {
  StoredManifest manifest = commit.manifest;
  if (session.rank() == 0) {
    require_no_successor(store, manifest.id);
    session.poll()();
    session.allow_commit();
    write_manifest(session, store, manifest);  // the commit
  }
  session.barrier();
  // No cache can hold this name as missing, for nobody has ever asked for it. So if it is absent,
  // this directory is not the one that rank 0 sees.
  const bool is_private = session.rank() != 0 && commit.is_leader &&
                          !open_if_present(store, manifest_name(manifest.id));
  manifest.text = session.offer(std::move(manifest.text), is_private);
  if (is_private) write_manifest(session, store, manifest);
  if (session.rank() != 0 && !is_private) return false;
  // Hosts that share a directory, but not rank 0's, may both get here.
  write_dcp_index(store, redraw_save_id(manifest.id, session.clock().random()), commit.dcp_index());
  if (const auto winner = find_successor(store, manifest.id)) {
    restore_dcp_index(session, store, *winner);
    fail_for_successor(winner->id);
  }
  return true;
}

}  // namespace

void sync_manifest(Store& store, const std::string& id) {
  store.sync(manifest_name(id));
  store.sync("");
}

void remove_manifest(Store& store, const std::string& id) {
  store.remove(manifest_name(id));
  store.sync("");
}

void remove_data_directory(Store& store, const std::string& id) {
  if (store.is_link(data_directory(id))) {
    store.remove(data_directory(id));
    return;
  }
  const Group::Keys names = store.list(data_directory(id)).value_or(Group::Keys{});
  for_each_request(store, names.size(), [&](std::size_t i) {
    if (const auto number = data_file_number(names[i])) store.remove(data_file_name(id, *number));
  });
  store.remove_directory(data_directory(id));
}

void require_no_successor(Store& store, const std::string& id) {
  if (const auto successor = find_successor(store, id)) fail_for_successor(successor->id);
}

bool commit(Session& session, Store& store, const Commit& commit) {
  session.enter("committing");
  const bool is_keeper = publish(session, store, commit);
  session.barrier();

  session.enter("cleaning up");
  std::vector<std::string> warnings;
  if (commit.is_leader) {
    // On a mount, this listing also lets stock readers on the host see the new .metadata.
    const Listing listing = list_checkpoint(store);
    if (is_keeper) warnings = remove_earlier(store, listing, commit);
  }
  session.warn(session.exchange(warnings, [](const auto& all) {
    const auto first = std::ranges::find_if(all, [](const auto& some) { return !some.empty(); });
    return first == all.end() ? std::vector<std::string>{} : *first;
  }));
  return is_keeper;
}

}  // namespace shardkeep
