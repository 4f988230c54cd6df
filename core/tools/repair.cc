#include "tools/repair.h"

#include <algorithm>
#include <map>
#include <numeric>

#include "directory/store_scope.h"
#include "formats/dcp/index_writer.h"
#include "formats/native/manifest_json.h"
#include "formats/native/whole_files.h"
#include "save/commit.h"
#include "tools/check_files.h"
#include "tools/convert/output.h"
#include "tools/opened.h"
#include "tools/verify.h"

namespace shardkeep {
namespace {

/// Whether .metadata is that of the newest manifest but for a few bytes, and not another save's.
bool has_garbled_id(Store& store, const Listing& listing) {
  const auto newest = find_newest_manifest(store, listing);
  if (!newest) return false;
  const std::string expected = build_dcp_index(decode_manifest(newest->text)).pickle;
  const std::string found = read_file(store, kDcpIndexName, std::ssize(expected) + 1).value_or("");
  constexpr int kFew = 4;
  return found.size() == expected.size() &&
         std::inner_product(found.begin(), found.end(), expected.begin(), 0, std::plus{},
                            std::not_equal_to{}) <= kFew;
}

/// The last save that the parts know of, which a backup may have the manifest of.
StoredManifest find_manifest(const ToolContext& context, const Stores& parts, const Stores& all) {
  JoinedStore joined(parts);
  std::string id;
  try {
    const ResolvedCheckpoint found =
        resolve_checkpoint(*context.session, joined, Prefer::Checkpoint);
    if (found.manifest.format != Format::Native) {
      fail(
          "shardkeep did not save this checkpoint, and its format keeps nothing to repair it "
          "with; ",
          "`shardkeep verify` names what is damaged");
    }
    id = found.manifest.id;
  } catch (const Error& error) {
    if (error.code() != ErrorCode::Damaged && error.code() != ErrorCode::Unfinished) throw;
    const Listing listing = list_checkpoint(joined);
    id = DcpIndexes::read(joined, listing).owner;
    // Only the user knows which of two whole checkpoints is wanted, and the error says so.
    const auto newest = find_newest_manifest(joined, listing);
    if (newest && !find_returned_save(joined, listing, *newest, id).empty()) throw;
    if (id.empty() || has_garbled_id(joined, listing)) {
      id = listing.manifest_ids.empty() ? listing.highest_id() : listing.manifest_ids.front();
    }
    if (id.empty()) throw;
  }
  for (Store* store : all) {
    auto text = read_manifest_file(*store, id);
    if (text && is_whole_manifest(*text)) return {id, std::move(*text)};
  }
  fail_damaged("there is no good copy of ", manifest_name(id),
               ", without which the data cannot be read; ",
               "pass the other hosts' directories too, or a backup with --from");
}

class Repairer {
 public:
  Repairer(const ToolContext& context, const Stores& parts, const Stores& backups, bool only_shows)
      : context_(&context), parts_(parts), all_(parts), only_shows_(only_shows) {
    all_.insert(all_.end(), backups.begin(), backups.end());
    stored_ = find_manifest(context, parts_, all_);
    manifest_ = decode_manifest(stored_.text);
    pieces_ = pieces_by_file(manifest_);
    good_.resize(manifest_.files.size());
    damaged_.resize(manifest_.files.size());
  }

  Repair run() {
    for (Store* part : parts_) check(*part, files_present(*part, manifest_));
    for (Store* backup : std::span(all_).subspan(parts_.size())) {
      std::vector<int> needed = files_present(*backup, manifest_);
      if (needed.empty()) {
        fail(backup->path_of(""), " has no file of this checkpoint (", manifest_name(stored_.id),
             "); pass a copy of the very same save to --from");
      }
      std::erase_if(needed, [&](int file) { return !good_[file].empty(); });
      check(*backup, needed);
    }
    const bool has_all = std::ranges::none_of(good_, &Stores::empty);
    for (int file = 0; file < std::ssize(good_); ++file) mend(file, has_all);
    const std::string index = build_dcp_index(manifest_, limits::kTensorBytes).pickle;
    for (Store* part : parts_) {
      rewrite(*part, manifest_name(stored_.id), stored_.text);
      rewrite(*part, kDcpIndexName, index);
    }
    return std::move(out_);
  }

 private:
  [[nodiscard]] bool is_part(const Store* store) const {
    return std::ranges::count(parts_, store) > 0;
  }

  void check(Store& store, const std::vector<int>& files) {
    for (const int file : files) context_->progress->total += manifest_.files[file].size;
    std::set<int> flawed;
    for (const Flaw& flaw : check_files(*context_, store, manifest_, pieces_, files).flaws)
      flawed.insert(flaw.file);
    for (const int file : files) {
      if (!flawed.contains(file)) good_[file].push_back(&store);
      if (flawed.contains(file) && is_part(&store)) damaged_[file].push_back(&store);
      bytes_in_[&store] += manifest_.files[file].size;
    }
    context_->progress->done = context_->progress->total.load();
  }

  /// `has_all` tells that these are not just a few of the hosts.
  void mend(int file, bool has_all) {
    if (good_[file].empty()) {
      out_.lost.emplace_back(manifest_.file_name(file), manifest_.names_in_files({file}));
      return;
    }
    for (Store* part : damaged_[file]) copy(file, *part);
    const auto copies = [&] {
      return std::ranges::count_if(good_[file], [&](Store* one) { return is_part(one); });
    };
    const auto wanted =
        std::min<std::ptrdiff_t>(has_all ? manifest_.copies : 1, std::ssize(parts_));
    while (copies() < wanted) {
      Store* emptiest = std::ranges::min(parts_, {}, [&](Store* part) {
        return std::pair(std::ranges::count(good_[file], part), bytes_in_[part]);
      });
      copy(file, *emptiest);
      bytes_in_[emptiest] += manifest_.files[file].size;
    }
  }

  void copy(int file, Store& target) {
    const std::string name = manifest_.file_name(file);
    Store& source = *good_[file].front();
    out_.actions.push_back({target.path_of(name), source.path_of(name)});
    good_[file].push_back(&target);
    if (only_shows_) return;
    context_->progress->total += 2 * manifest_.files[file].size;
    target.make_directory(data_directory(stored_.id));
    Output output(target, {name}, {.exact = target.mode(name)}, context_->memory / 2,
                  context_->session->clock());
    copy_file(*source.open(name), *output.create(name, manifest_.files[file].size),
              [&](std::int64_t bytes) { context_->progress->done += bytes; });
    output.publish();
    if (check_files(*context_, target, manifest_, pieces_, {file}).flaws.empty()) return;
    fail_damaged("the new copy at ", target.path_of(name), " is damaged too; check that disk");
  }

  void rewrite(Store& part, const std::string& name, const std::string& contents) {
    if (read_file(part, name, std::ssize(contents) + 1) == contents) return;
    out_.actions.push_back({part.path_of(name), ""});
    if (only_shows_) return;
    require_no_successor(part, stored_.id);
    sync_manifest(part, stored_.id);
    if (name != kDcpIndexName) mark_cleanup(part, list_checkpoint(part), stored_.id);
    part.replace(name,
                 scratch_name(redraw_save_id(stored_.id, context_->session->clock().random())),
                 bytes_of(contents));
  }

  const ToolContext* context_;
  Stores parts_;
  Stores all_;
  bool only_shows_;
  StoredManifest stored_;
  Manifest manifest_;
  std::vector<std::vector<PieceId>> pieces_;
  // For each file, the stores with such a copy:
  std::vector<Stores> good_;
  std::vector<Stores> damaged_;
  std::map<const Store*, std::int64_t> bytes_in_;
  Repair out_;
};

}  // namespace

Repair repair(const ToolContext& context, const Stores& parts, const Stores& backups,
              bool only_shows) {
  const StoreScope scope(*context.session, *parts.front());
  return Repairer(context, parts, backups, only_shows).run();
}

}  // namespace shardkeep
