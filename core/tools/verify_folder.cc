// The entry point of `shardkeep verify`: it checks a folder's checkpoint, and every other one that
// lies in the folder. verify.cc checks each.
#include <algorithm>

#include "base/contains.h"
#include "directory/contents.h"
#include "directory/store_scope.h"
#include "formats/discover.h"
#include "formats/file_kind.h"
#include "formats/model_folder.h"
#include "store/subdirectory.h"
#include "tools/joined_store.h"
#include "tools/paths.h"
#include "tools/verify.h"

namespace shardkeep {
namespace {

using Names = std::vector<std::string>;

/// One file within a Store, as a Store whose root is that file.
class OneFile final : public Subdirectory {
 public:
  using Subdirectory::Subdirectory;

  std::optional<Names> list(const std::string& /*directory*/) override {
    fail_for_file(path_of(""));
  }
};

/// Like list_if_directory(), but it gives nothing for any path that cannot be listed, such as a
/// folder that is closed to this user.
std::optional<Listing> list_folder(Store& store) {
  Listing listing;
  succeeds([&] { listing = list_checkpoint(store); });
  PollScope::poll();
  return listing.exists ? std::optional(listing) : std::nullopt;
}

/// Whether a file is likely to be a checkpoint. A name that ends in .bin or .pkl says little, so
/// there the first bytes decide.
bool is_worth_checking(Store& folder, const std::string& name) {
  if (is_checkpoint_file(name)) return true;
  if (name.starts_with("random_states_") && name.ends_with(".pkl")) return true;  // accelerate's
  if ((!name.ends_with(".bin") && !name.ends_with(".pkl")) || name.starts_with("._")) return false;
  return succeeds([&] { format_of_file(read_file(folder, name, kFileHeadBytes).value_or("")); });
}

/// Walks a folder, and adds what it finds in each further checkpoint to one Verification.
class FolderVerifier {
 public:
  FolderVerifier(const ToolContext& context, bool requires_finite, Verification& out)
      : context_(context), requires_finite_(requires_finite), out_(&out) {}

  /// Checks the files and subfolders, except those in `done`. `prefix` is the folder's path from
  /// the top, for the report.
  void check_contents(Store& folder, const Listing& listing, const std::string& prefix,
                      const Names& done, int depth) {
    Names loose;
    for (const std::string& name : listing.others) {
      if (name.starts_with('.') || contains(done, name)) continue;
      Subdirectory directory(folder, name);
      if (const auto inside = list_folder(directory)) {
        // A run's steps are verified one at a time, and a link leads out of the folder.
        const bool is_step = is_native_step_name(name);
        if (depth < limits::kSearchDepth && !is_step && !folder.is_link(name)) {
          check_subfolder(directory, *inside, prefix + name + "/", depth + 1);
        }
      } else if (is_worth_checking(folder, name)) {
        loose.push_back(name);
        check_file(folder, name, prefix);
      }
    }
    for (const std::string& sentence : describe_partial_sets(loose))
      report_missing(sentence, folder.path_of(""));
  }

 private:
  void report_missing(const std::string& what, const std::string& file) {
    out_->problems.push_back(
        {.kind = Verification::Problem::Kind::Missing, .what = what, .file = file});
  }

  void check_file(Store& folder, const std::string& name, const std::string& prefix) {
    if (folder.is_link(name) && !folder.mode(name)) {
      report_missing("it is a link that leads nowhere", folder.path_of(name));
      return;
    }
    OneFile file(folder, name);
    check(file, prefix + name);
  }

  void check_subfolder(Store& folder, const Listing& listing, const std::string& prefix,
                       int depth) {
    const bool has_checkpoint = listing.has_commit() || !listing.stock_data.empty();
    const Names done = has_checkpoint || !standard_model_file(listing.others).empty()
                           ? check(folder, prefix)
                           : Names{};
    check_contents(folder, listing, prefix, done, depth);
  }

  /// Verifies one checkpoint, and returns the names of its data files. One that cannot be opened as
  /// any format is noted as unverifiable.
  Names check(Store& store, const std::string& name) {
    Names files;
    Verification found;
    try {
      found = verify_one(context_, {&store},
                         {.requires_finite = requires_finite_, .may_be_partial = true}, files);
    } catch (const Error& error) {  // such as TorchScript, or a bare pickle
      context_.session->poll()();
      if (error.code() != ErrorCode::NotDownloaded) {
        out_->unverifiable.push_back(concat(name, " could not be checked: ", error.what(), "."));
        return files;
      }
      found.problems.push_back(
          {.kind = Verification::Problem::Kind::Missing, .what = error.what()});
    }
    out_->also_checked.push_back(name);
    out_->checked_bytes += found.checked_bytes;
    out_->unchecked_bytes += found.unchecked_bytes;
    for (Verification::Problem& problem : found.problems) {
      if (!problem.file.starts_with(store.path_of(""))) problem.file = store.path_of(problem.file);
      out_->problems.push_back(std::move(problem));
    }
    for (std::string& note : found.unverifiable) {
      if (!contains(out_->unverifiable, note)) out_->unverifiable.push_back(std::move(note));
    }
    return files;
  }

  ToolContext context_;
  bool requires_finite_;
  Verification* out_;
};

}  // namespace

Verification verify(const ToolContext& context, const Stores& host_dirs, bool requires_finite) {
  // All that the folder holds is checked, so there is no need to choose between kinds.
  ToolContext choosing = context;
  if (choosing.prefer == Prefer::Neither) choosing.prefer = Prefer::Checkpoint;
  JoinedStore folder(host_dirs);
  const StoreScope scope(*context.session, folder);
  const std::optional<Listing> listing = list_folder(folder);
  Names done;
  Verification out;
  std::optional<Error> no_checkpoint;
  try {
    out = verify_one(choosing, host_dirs, {.requires_finite = requires_finite}, done);
  } catch (const Error& error) {
    // A folder with no one model, such as one of torch.save files or of a Trainer's checkpoints,
    // may still have some to check.
    if (!listing || listing->has_commit() || error.code() != ErrorCode::NoCheckpoint) throw;
    no_checkpoint = error;
  }
  if (!listing) return out;
  // A model that could not be opened is reported already, so its files are not tried one by one.
  if (!out.format && !no_checkpoint) {
    std::ranges::copy_if(listing->others, std::back_inserter(done), is_model_file);
  }
  FolderVerifier(choosing, requires_finite, out)
      .check_contents(folder, *listing, /*prefix=*/"", done, /*depth=*/0);
  if (no_checkpoint && out.also_checked.empty() && out.problems.empty())
    throw Error(*no_checkpoint);
  return out;
}

}  // namespace shardkeep
