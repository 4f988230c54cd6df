#include "tools/gc.h"

#include <algorithm>
#include <deque>
#include <set>

#include "directory/store_scope.h"
#include "formats/native/manifest_json.h"
#include "manager/step_directory.h"
#include "manager/tiers/tier_marks.h"
#include "save/commit.h"
#include "store/subdirectory.h"
#include "tools/check_files.h"
#include "tools/convert/output.h"
#include "tools/joined_store.h"
#include "tools/paths.h"
#include "tools/shared_files.h"

namespace shardkeep {
namespace {

using Names = std::vector<std::string>;

/// Collects in one checkpoint's directory, across all hosts. The constructor only reads.
class GarbageCollector {
 public:
  GarbageCollector(const ToolContext& context, Stores host_dirs, const GcOptions& options,
                   std::vector<Leftover>& out)
      : context_(&context),
        options_(options),
        now_(context.session->clock().unix_time()),
        joined_(std::move(host_dirs)),
        out_(&out),
        listing_(list_checkpoint(joined_)),
        published_(DcpIndexes::read(joined_, listing_).save_id),
        newest_(find_newest_manifest(joined_, listing_).value_or(StoredManifest{})) {
    if (newest_.id.empty()) return;
    returned_ = find_copied_back_save(joined_, listing_, newest_, published_);
    manifest_ = decode_manifest(newest_.text);
    present_ = files_present(joined_, manifest_);
  }

  /// Whether the checkpoint proves that the directories of all hosts are given: each of its files
  /// has one copy, and all are here, rank 0's included.
  [[nodiscard]] bool shows_all_hosts() const {
    return !present_.empty() && present_.size() == manifest_.files.size() &&
           manifest_.copies == 1 && manifest_.files.front().stream.rank == 0;
  }
  [[nodiscard]] const Stores& host_dirs() const { return joined_.host_dirs(); }

  /// Lists the leftovers, deletes the garbage if asked to, and returns whether it deleted any.
  bool run(bool has_all_hosts) {
    options_.has_all_hosts |= has_all_hosts;
    std::set<std::string> ids(listing_.data_ids.begin(), listing_.data_ids.end());
    ids.insert(listing_.manifest_ids.begin(), listing_.manifest_ids.end());
    ids.erase(newest_.id);
    for (const std::string& id : ids) collect_save(id);
    for (Store* host_dir : joined_.host_dirs()) {
      const Listing listing = list_checkpoint(*host_dir);
      for (const std::string& id : listing.scratch_ids) {
        // The draft of a save's manifest goes or stays with that save.
        if (!ids.contains(id)) collect_file(*host_dir, scratch_name(id), id);
      }
      // The marker says that the newest save has yet to delete earlier ones. Those are gone now.
      if (has_deleted_ && listing.manifest_ids == Names{newest_.id}) {
        host_dir->remove(cleanup_marker_name(newest_.id));
      }
      collect_unpublished(*host_dir, "", listing.others);
      if (newest_.id.empty()) continue;
      const std::string directory = data_directory(newest_.id);
      collect_unpublished(*host_dir, directory + "/", host_dir->list(directory).value_or(Names{}));
    }
    if (!listing_.stock_data.empty() && listing_.dcp_indexes.empty()) {
      out_->push_back(
          {.path = joined_.path_of("__*.distcp"),
           .bytes = bytes_of_all(joined_, "", listing_.stock_data),
           .what = "data of stock DCP without an index",
           .why_spared = "shardkeep did not write it, and the index may be on another host"});
    }
    return has_deleted_;
  }

 private:
  static std::int64_t bytes_of_all(Store& store, const std::string& prefix, const Names& names) {
    std::atomic<std::int64_t> bytes = 0;
    for_each_request(store, names.size(), [&](std::size_t i) {
      if (const auto file = open_if_present(store, prefix + names[i])) bytes += file->size();
    });
    return bytes;
  }

  /// The reason to spare save `id` for its age, or "" if it is old enough.
  [[nodiscard]] std::string why_too_young(const std::string& id) const {
    const Clock::Duration age = now_ - time_of_save(id);
    if (options_.least_age.count() == 0 || age >= options_.least_age) return "";
    return concat(
        "it began ",
        std::max<std::int64_t>(std::chrono::duration_cast<std::chrono::minutes>(age).count(), 0),
        " minutes ago, and may be in flight; if no job is saving here, pass --older-than 0");
  }

  /// Whether the newest checkpoint is whole. The first call reads all its data, because the save
  /// before it may be the only good one.
  bool is_newest_sound() {
    if (!is_newest_sound_) {
      is_newest_sound_ =
          present_.size() == manifest_.files.size() &&
          check_files(*context_, joined_, manifest_, pieces_by_file(manifest_), present_)
              .flaws.empty();
    }
    return *is_newest_sound_;
  }

  /// The reason to keep save `id`, which is not the newest, or "" if it is garbage.
  std::string why_spared(const std::string& id) {
    if (id == returned_) return "it has been copied back here, as a backup would be";
    if (id == published_) {
      return ".metadata names it, so it was committed; run `shardkeep repair`";
    }
    if (id < newest_.id) {
      const bool is_loadable = std::ranges::count(listing_.manifest_ids, id) > 0;
      if (is_loadable && (published_ > newest_.id || !is_newest_sound())) {
        return "the save that replaced it is not whole here; if each host has a directory of its "
               "own, pass them all";
      }
      return why_too_young(newest_.id).empty() ? "" : why_too_young(id);
    }
    if (open_if_present(joined_, manifest_name(id))) {
      return "it has a manifest, so it may be a damaged checkpoint; run `shardkeep verify`";
    }
    // The commit comes first in rank 0's directory, and a crash can keep it from the others.
    if (!options_.has_all_hosts) {
      return "rank 0 may have committed it on another host; if the directory is shared, or these "
             "are all hosts', pass --all-hosts";
    }
    return why_too_young(id);
  }

  /// Lists what each host has of save `id`, and deletes it if it is garbage.
  void collect_save(const std::string& id) {
    const std::string reason = why_spared(id);
    const std::string directory = data_directory(id);
    const char* what =
        id < newest_.id ? "a save that a later one has replaced" : "a save that never finished";
    if (id == published_) what = "a save whose manifest is damaged, missing or replaced";
    for (Store* host_dir : joined_.host_dirs()) {
      auto files = host_dir->list(directory);
      if (files)
        std::erase_if(*files, [](const std::string& name) { return !data_file_number(name); });
      const std::int64_t manifest_bytes = bytes_of_all(*host_dir, "", {manifest_name(id)});
      if (!files && !open_if_present(*host_dir, manifest_name(id))) continue;
      if (files) {  // to delete one of several links frees nothing
        const SharedFiles shared = SharedFiles::around(*host_dir);
        std::erase_if(*files, [&](const std::string& name) {
          return !shared.steps_with(*host_dir, concat(directory, "/", name)).empty();
        });
      }
      out_->push_back({.path = host_dir->path_of(files ? directory : manifest_name(id)),
                       .bytes = manifest_bytes +
                                bytes_of_all(*host_dir, directory + "/", files.value_or(Names{})),
                       .what = what,
                       .why_spared = reason});
    }
    if (!reason.empty() || !options_.deletes) return;
    // Without its draft the save can no longer commit, but it may have done so since the listing.
    for (Store* host_dir : joined_.host_dirs()) discard_draft(*host_dir, id);
    if (id > newest_.id && find_successor(joined_, newest_.id)) {
      fail(ErrorCode::Conflict, "a save has just finished in ", joined_.path_of(""),
           "; run this again");
    }
    // Each stage ends on all hosts before the next, so that no manifest outlives its data.
    for (Store* host_dir : joined_.host_dirs()) sync_manifest(*host_dir, newest_.id);
    for (Store* host_dir : joined_.host_dirs()) remove_manifest(*host_dir, id);
    for (Store* host_dir : joined_.host_dirs()) remove_data_directory(*host_dir, id);
    for (Store* host_dir : joined_.host_dirs()) host_dir->remove(cleanup_marker_name(id));
    has_deleted_ = true;
  }

  /// Collects the scratch files of convert and repair among `names`.
  void collect_unpublished(Store& host_dir, const std::string& prefix, const Names& names) {
    for (const std::string& name : names) {
      if (const auto id = unpublished_id(name)) collect_file(host_dir, prefix + name, *id);
    }
  }

  void collect_file(Store& host_dir, const std::string& name, const std::string& id) {
    const std::string reason = why_too_young(id);
    out_->push_back({.path = host_dir.path_of(name),
                     .bytes = bytes_of_all(host_dir, "", {name}),
                     .what = "a file that never got its name",
                     .why_spared = reason});
    if (!reason.empty() || !options_.deletes) return;
    host_dir.remove(name);
    has_deleted_ = true;
  }

  const ToolContext* context_;
  GcOptions options_;
  Clock::Duration now_;
  JoinedStore joined_;
  std::vector<Leftover>* out_;
  Listing listing_;
  /// The save that .metadata names.
  std::string published_;
  StoredManifest newest_;
  /// An earlier save that has been copied back beside the newest, or "".
  std::string returned_;
  /// The newest manifest, and those of its files that some host has.
  Manifest manifest_;
  std::vector<int> present_;
  std::optional<bool> is_newest_sound_;
  bool has_deleted_ = false;
};

}  // namespace

std::vector<Leftover> collect_garbage(const ToolContext& context, const Stores& host_dirs,
                                      const GcOptions& options) {
  JoinedStore root(host_dirs);
  const StoreScope scope(*context.session, root);
  const Listing listing = list_checkpoint(root);
  if (!listing.exists)
    fail(ErrorCode::NoCheckpoint, "there is no such directory; check the path",
         root.traits().why_invisible);
  std::vector<Leftover> leftovers;
  std::deque<Subdirectory> directories;
  std::deque<GarbageCollector> collectors;
  collectors.emplace_back(context, host_dirs, options, leftovers);
  for (const std::string& name : listing.others) {
    if (!is_step_name(name)) continue;
    Stores step;
    for (Store* host_dir : host_dirs) {
      Subdirectory& directory = directories.emplace_back(*host_dir, name);
      if (is_listable(directory) && !directory.is_link("")) step.push_back(&directory);
    }
    if (!step.empty()) collectors.emplace_back(context, step, options, leftovers);
  }
  // The steps of a run lie on the same hosts, so the proof of one step serves for all.
  const bool has_all_hosts = std::ranges::any_of(collectors, &GarbageCollector::shows_all_hosts);
  for (GarbageCollector& collector : collectors) {
    if (!collector.run(has_all_hosts) || &collector == &collectors.front()) continue;
    for (Store* step : collector.host_dirs()) step->remove_directory("");
  }
  if (leftovers.empty() && collectors.size() == 1 && listing.highest_id().empty() &&
      listing.dcp_indexes.empty() && !listing.others.empty() && !has_run_mark(listing.others) &&
      !find_root_of_local_tier(root, listing.others)) {
    fail(ErrorCode::Usage, "it holds neither saves nor a manager's steps, only ",
         short_list(listing.others), "; pass the very path that was saved to");
  }
  return leftovers;
}

}  // namespace shardkeep
