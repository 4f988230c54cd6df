#include "tools/verify.h"

#include <algorithm>
#include <map>

#include "directory/store_scope.h"
#include "formats/dcp/index_writer.h"
#include "formats/format_table.h"
#include "formats/native/manifest_json.h"
#include "formats/safetensors/safetensors.h"
#include "formats/whole_files.h"
#include "geometry/tiling.h"
#include "tools/check_files.h"
#include "tools/keys.h"
#include "tools/numbers.h"
#include "tools/opened.h"
#include "tools/shared_files.h"
#include "tools/stock_traces.h"

namespace shardkeep {
namespace {

using Problem = Verification::Problem;
using ProblemKind = Problem::Kind;

/// Checks one checkpoint whose manifest could be read. run() lists the checks.
class Verifier {
 public:
  Verifier(const ToolContext& context, OpenedCheckpoint& opened)
      : context_(&context),
        opened_(&opened),
        manifest_(&opened.manifest()),
        pieces_(pieces_by_file(*manifest_)) {
    const std::vector<Leaf> leaves = list_leaves(*manifest_);
    for (const Leaf& leaf : leaves) names_.emplace(leaf.array, leaf.name);
    // A container may have an array too: itself as one value, where torch_xla looks for it.
    for (int node = 0; node < std::ssize(manifest_->nodes); ++node) {
      const int array = manifest_->nodes[node].array;
      if (array != kNone && !names_.contains(array))
        names_.emplace(array, dotted_name(manifest_->nodes, node));
    }
    out_ = {.format = manifest_->format,
            .keys = static_cast<int>(leaves.size()),
            .files = static_cast<int>(manifest_->files.size()),
            .problems = {},
            .advice = {},
            .unverifiable = {}};
  }

  Verification run(bool requires_finite) {
    check_tiling();
    check_data(opened_->store().host_dirs());
    if (manifest_->format == Format::Native) check_manifests();
    if (traits_of(manifest_->format).is_stock_dcp)
      diagnose_stock(opened_->store(), *manifest_, out_);
    if (traits_of(manifest_->format).is_model_weights) check_json_index();
    if (requires_finite) check_numbers();
    list_unverifiable();
    return std::move(out_);
  }

 private:
  /// Adds a problem for each name of `array`, or one without a key if that is kNone.
  void report(ProblemKind kind, const std::string& what, int array, const Box& where,
              const std::string& file) {
    if (array == kNone) {
      out_.problems.push_back({.kind = kind, .what = what, .file = file});
      return;
    }
    if (kind != ProblemKind::NotFinite) unsound_.insert(array);
    const auto [first, end] = names_.equal_range(array);
    const bool has_axes = !manifest_->arrays[array].is_value && where.axes() > 0;
    std::for_each(first, end, [&](const auto& name) {
      out_.problems.push_back({.kind = kind,
                               .what = what,
                               .key = name.second,
                               .where = has_axes ? std::optional(where) : std::nullopt,
                               .file = file});
    });
  }

  void advise(const std::string& advice) {
    if (std::ranges::count(out_.advice, advice) == 0) out_.advice.push_back(advice);
  }

  /// Reports the elements that no piece has, those that several have, and arrays that the reader
  /// of the format has found to be damaged.
  void check_tiling() {
    std::int64_t faults = 0;
    for (int array = 0; array < std::ssize(manifest_->arrays); ++array) {
      const Layout& layout = manifest_->layout_of(array);
      const Array& one = manifest_->arrays[array];
      if (!one.refusal.empty() && one.refusal_code == ErrorCode::Damaged)
        report(ProblemKind::Damaged, "it " + one.refusal, array, {}, /*file=*/"");
      // One rank's file is meant to lack the shards of the others.
      if (layout.pieces.is_grid() || !one.is_readable() || manifest_->other_ranks > 0) continue;
      for (const auto& [kind, where] :
           find_tiling_faults(Box::whole(layout.shape), layout.pieces.boxes())) {
        require_few_tiling_faults(++faults);
        const bool is_gap = kind == TilingFault::Kind::Gap;
        report(is_gap ? ProblemKind::Gap : ProblemKind::Overlap,
               is_gap ? "no file has these elements" : "these elements are stored twice", array,
               where, /*file=*/"");
      }
    }
  }

  /// Reads each host's copy of each data file.
  void check_data(const Stores& host_dirs) {
    std::vector<std::vector<int>> present;
    std::vector<int> copies(manifest_->files.size());
    for (Store* host_dir : host_dirs) {
      for (const int file : present.emplace_back(files_present(*host_dir, *manifest_))) {
        ++copies[file];
        context_->progress->total += manifest_->files[file].size;
      }
    }
    std::vector<int> good_copies = copies;
    for (std::size_t i = 0; i < host_dirs.size(); ++i) {
      const FileCheck check =
          check_files(*context_, *host_dirs[i], *manifest_, pieces_, present[i]);
      out_.checked_bytes += check.checked_bytes;
      out_.unchecked_bytes += check.unchecked_bytes;
      std::set<int> damaged;
      for (const Flaw& flaw : check.flaws) {
        report(ProblemKind::Damaged, flaw.what, flaw.array, flaw.where,
               host_dirs[i]->path_of(manifest_->file_name(flaw.file)));
        if (damaged.insert(flaw.file).second) --good_copies[flaw.file];
      }
      advise_on_links(*host_dirs[i], damaged);
    }
    for (int file = 0; file < std::ssize(copies); ++file)
      advise_on_copies(file, copies[file], good_copies[file]);
    context_->progress->done = context_->progress->total.load();
  }

  /// Names the other steps that the damage of these files has struck too.
  void advise_on_links(Store& host_dir, const std::set<int>& damaged) {
    if (damaged.empty() || manifest_->stable_arrays == 0) return;
    const SharedFiles shared = SharedFiles::around(host_dir);
    for (const int file : damaged) {
      const std::string name = manifest_->file_name(file);
      const std::vector<std::string> steps = shared.steps_with(host_dir, name);
      if (steps.empty()) continue;
      advise(concat(host_dir.path_of(name), " is one file with several links, so the same damage ",
                    "is in ", short_list(steps), ". The run's other steps do not share it."));
    }
  }

  /// Reports a file that no host has, and tells how one that lacks a good copy can get it back.
  void advise_on_copies(int file, int copies, int good_copies) {
    const bool is_native = manifest_->format == Format::Native;
    // Only a local tier records the checksums of whole files, and a copy of its step has a new id.
    const auto& label = manifest_->label;
    if (good_copies == 0 && manifest_->has_file_crcs && label && label->original_id.empty()) {
      advise(
          "This step is in a local tier. A manager's restore takes what it lacks from the root, or "
          "passes over it if it was never drained.");
    }
    if (copies == 0) {
      const std::string what =
          is_native ? concat("the file, which rank ", manifest_->files[file].stream.rank,
                             " wrote, is missing")
                    : "the file is missing";
      for (const PieceId id : pieces_[file])
        report(ProblemKind::Missing, what, id.array, manifest_->box_of(id),
               manifest_->file_name(file));
      advise("If each host saved to a directory of its own, pass all those directories.");
    } else if (good_copies == 0) {
      advise(is_native ? "With a backup of this checkpoint, `shardkeep repair PATH --from BACKUP` "
                         "restores the damaged files. Other keys still load."
                       : "Restore the damaged files from a copy. Other keys still load.");
    } else if (good_copies < copies) {
      advise(
          "Another of these directories has a good copy: run `shardkeep repair` with the same "
          "paths.");
    } else if (copies < manifest_->copies && opened_->store().host_dirs().size() > 1) {
      advise(
          "Some files have only one of their two copies here. If these are all hosts, `shardkeep "
          "repair` makes the other.");
    }
  }

  /// Reports the keys that a Hugging Face index promises, and that no file has.
  void check_json_index() {
    Store& store = opened_->store();
    const std::string first = manifest_->file_name(0);
    if (first.empty()) return;
    // The path is the index itself, or else a folder, where each index of these files is checked.
    const bool is_given = first.starts_with("../");
    std::set<std::string> stored;
    for (const auto& [array, name] : names_) stored.insert(name);
    for (const std::string& index :
         is_given ? std::vector<std::string>{""} : list_checkpoint(store).others) {
      if (!is_given && !index.ends_with(".index.json")) continue;
      std::map<std::string, std::string> files;
      succeeds([&] { files = weight_map_in(read_json_index_file(store, index).value_or("")); });
      if (!is_given &&
          std::ranges::none_of(files, [&](const auto& one) { return one.second == first; }))
        continue;
      for (const auto& [key, file] : files) {
        if (!stored.contains(key))
          out_.problems.push_back({.kind = ProblemKind::Missing,
                                   .what = "the index names this key, but no file has it",
                                   .key = key,
                                   .file = file});
      }
    }
  }

  /// Checks each host's copy of the manifest, and of the .metadata that follows from it.
  void check_manifests() {
    const std::string name = manifest_name(manifest_->id);
    const std::string index = build_dcp_index(*manifest_).pickle;
    const auto check = [&](Store& host_dir, const std::string& file, const char* role,
                           auto is_right) {
      const auto text = read_file(host_dir, file, limits::kTensorBytes);
      if (text && is_right(*text)) return;
      report(text ? ProblemKind::Damaged : ProblemKind::Missing,
             concat(role, text ? " is damaged, or is that of another save" : " is missing"), kNone,
             {}, host_dir.path_of(file));
      advise(
          "`shardkeep repair` with the same paths rewrites the manifest and .metadata. No data is "
          "lost by those.");
    };
    for (Store* host_dir : opened_->store().host_dirs()) {
      check(*host_dir, name, "this copy of the manifest", is_whole_manifest);
      if (opened_->checkpoint().has_second_checkpoint()) continue;
      check(*host_dir, kDcpIndexName, "the index for stock DCP", [&](const std::string& text) {
        return text == index || text == build_dcp_index(*manifest_, limits::kTensorBytes).pickle;
      });
    }
  }

  /// Looks for NaN and Inf in the floating-point tensors that have no other problem.
  void check_numbers() {
    std::vector<int> arrays;
    for (int array = 0; array < std::ssize(manifest_->arrays); ++array) {
      const DType& dtype = *manifest_->arrays[array].dtype;
      const bool is_whole_number =
          dtype.kind != DType::Kind::Float && dtype.kind != DType::Kind::Raw;
      if (!is_whole_number && manifest_->arrays[array].is_readable() && !unsound_.contains(array))
        arrays.push_back(array);
    }
    const std::vector<bool> is_opaque = opened_->find_opaque(arrays);
    std::vector<OpenedCheckpoint::Request> requests;
    std::vector<std::string> skipped;
    for (std::size_t i = 0; i < arrays.size(); ++i) {
      if (is_opaque[i] || !is_numeric(*manifest_->arrays[arrays[i]].dtype)) {
        skipped.push_back(in_quotes(names_.lower_bound(arrays[i])->second));
        continue;
      }
      requests.push_back({.array = arrays[i]});
      context_->progress->total += opened_->bytes_of(arrays[i]);
    }
    std::vector<Statistics> found(requests.size());
    opened_->stream(requests, [&](const Slab& slab) { found[slab.request].add(slab.view); });
    for (std::size_t i = 0; i < found.size(); ++i) {
      const Statistics& one = found[i];
      if (one.nans + one.infinities == 0) continue;
      report(ProblemKind::NotFinite,
             concat(one.nans, " NaN and ", one.infinities, " Inf, of which this is the first"),
             requests[i].array, {one.first_not_finite, Dims(one.first_not_finite.size(), 1)},
             /*file=*/"");
    }
    if (std::ranges::any_of(manifest_->arrays, &Array::is_value)) {
      out_.unverifiable.emplace_back(
          "Pickled values, and any tensors inside them, are not searched for NaN.");
    }
    if (!skipped.empty())
      out_.unverifiable.push_back("Tensor subclasses and packed dtypes are not searched for NaN: " +
                                  short_list(skipped) + ".");
  }

  /// Notes the faults that this format gives no means to find.
  void list_unverifiable() {
    std::vector<std::string>& notes = out_.unverifiable;
    const Format format = manifest_->format;
    if (format == Format::Safetensors) {
      notes.emplace_back("safetensors has no checksums, so a changed byte of data goes unnoticed.");
      if (manifest_->files.front().name.starts_with("shard-")) {
        notes.emplace_back(
            "Shards record no whole shapes, so a tensor whose end is lost just looks shorter.");
      }
    } else if (out_.unchecked_bytes > 0) {
      notes.push_back(concat(out_.unchecked_bytes, " bytes were saved without a checksum."));
    }
    for (const auto& [array, name] : names_) {
      const Array& one = manifest_->arrays[array];
      if (!one.unknown_dtype.empty())
        notes.push_back(concat(in_quotes(name), " has the unknown dtype ", one.unknown_dtype, "."));
      if (!one.refusal.empty() && one.refusal_code != ErrorCode::Damaged)
        notes.push_back(concat(in_quotes(name), " ", one.refusal, "."));
    }
    if (!traits_of(format).unverifiable.empty()) notes.emplace_back(traits_of(format).unverifiable);
  }

  const ToolContext* context_;
  OpenedCheckpoint* opened_;
  const Manifest* manifest_;
  std::vector<std::vector<PieceId>> pieces_;
  /// The names of each array. A tied one has several.
  std::multimap<int, std::string> names_;
  /// The arrays that cannot be read whole.
  std::set<int> unsound_;
  Verification out_;
};

}  // namespace

bool is_broken_checkpoint(const Error& error) {
  const ErrorCode code = error.code();
  return code == ErrorCode::Damaged || code == ErrorCode::FileLost ||
         code == ErrorCode::FileNotFound || code == ErrorCode::Unfinished;
}

Verification verify_one(const ToolContext& context, const Stores& host_dirs,
                        const VerifyOptions& options, std::vector<std::string>& files) {
  const StoreScope scope(*context.session, *host_dirs.front());
  std::optional<OpenedCheckpoint> opened;
  try {
    opened.emplace(context, host_dirs, options.may_be_partial);
  } catch (const Error& error) {
    if (!is_broken_checkpoint(error)) throw;
    const bool is_damaged = error.code() == ErrorCode::Damaged;
    Verification failed;
    failed.problems.push_back(
        {.kind = is_damaged ? ProblemKind::Damaged : ProblemKind::Missing, .what = error.what()});
    JoinedStore all(host_dirs);
    succeeds([&] { diagnose_unindexed_stock(all, failed); });
    return failed;
  }
  for (int file = 0; file < std::ssize(opened->manifest().files); ++file)
    files.push_back(opened->manifest().file_name(file));
  return Verifier(context, *opened).run(options.requires_finite);
}

}  // namespace shardkeep
