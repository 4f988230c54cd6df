#include "tools/export/model_export.h"

#include <numeric>

#include "directory/store_scope.h"
#include "tools/convert/recorded_layout.h"
#include "tools/export/chunk_writer.h"
#include "tools/export/file_plan.h"

namespace shardkeep {
namespace {

/// What the other writers need to know of the destination, which only rank 0 has looked at.
struct Ground {
  std::vector<std::string> obsolete = {};
  std::optional<int> mode = {};

  static auto fields(auto& self) { return std::tie(self.obsolete, self.mode); }
};

/// What one rank has written: its files, and the entry of each for the index's record.
using WrittenShards = std::pair<std::vector<Output::File>, std::vector<std::string>>;

/// Collective. The records of all ranks as one. They differ only between pipeline stages.
ModelRecord merge_records(Session& session, const std::string& note) {
  return ModelRecord::from_note(
      session.gather_deduplicated({note}, [](const DedupGather& gathered) {
        if (gathered.parts.size() == 1) return gathered.parts.front();
        ModelRecord all = ModelRecord::from_note(gathered.parts.front());
        for (const std::string& part : gathered.parts) all.merge(ModelRecord::from_note(part));
        return all.to_note();
      }));
}

/// Collective. Throws unless the options that shape the files are the same on all ranks.
void require_same_options(Session& session, const ModelExportOptions& options) {
  const std::string own = concat(options.dtype == nullptr ? "" : options.dtype->name, " ",
                                 options.max_shard_bytes.value_or(0));
  if (session.unite(std::vector{own}).size() > 1)
    fail(ErrorCode::Usage,
         "the ranks ask for different dtypes or shard sizes; pass the same on all");
}

}  // namespace

ModelExport::ModelExport(Session& session, Store& store, const State& state, Stager* stager,
                         const ModelExportOptions& options)
    : session_(&session),
      store_(&store),
      save_(session, store, state, stager, {.memory = options.memory}),
      manifest_(save_.plan()),
      plan_(ExportPlan::of(manifest_, {.dtype = options.dtype})),
      context_{.session = &session, .progress = &progress_, .memory = options.memory},
      options_{.max_shard_bytes = options.max_shard_bytes,
               .overwrites = options.overwrites,
               .names = options.names},
      job_{.context = &context_,
           .manifest = &manifest_,
           .plan = &plan_,
           .options = &options_,
           .result = &result_} {
  require_same_options(session, options);
  ModelRecord record = merge_records(session, options.record);
  record.files = options.files;
  plan_.record = std::make_shared<ModelRecord>(std::move(record));
  apply_recorded_layout(plan_, manifest_, options.dtype);
  options_.choice.dtype = options.dtype;
  for (const auto& [name, array] : list_tensors(job_)) {
    for (const int source : manifest_.as_mapped(array, name).arrays()) {
      if (manifest_.arrays[source].opaque_bytes.empty()) continue;
      fail({.code = ErrorCode::Unsupported, .key = name}, in_quotes(name),
           " is a tensor subclass, such as a quantized one, which only its own code can read; "
           "use the model's save_pretrained");
    }
  }
  session.warn(plan_.warnings);
}

void ModelExport::write_and_publish() {
  const StoreScope scope(*session_, *store_);
  const bool is_first = session_->rank() == 0;
  session_->enter("opening the directory");
  FolderContents contents;
  const Ground ground = session_->broadcast([&] {
    contents = prepare_folder(job_, *store_);
    return Ground{.obsolete = contents.obsolete, .mode = contents.mode.exact};
  });
  Output output = job_.output(*store_, ground.obsolete, {.exact = ground.mode});
  if (is_first) write_companions(output, contents);
  const std::vector<int> candidates = find_ranks_that_see_the_folder();
  const FilePlans files =
      session_->broadcast([&] { return plan_files(job_, contents.tensors, candidates); });

  session_->enter("writing data");
  const std::vector<std::string> entries = write_shards(job_, save_, files, output);
  session_->warn(result_.warnings);

  // A writer gives up its files before rank 0 may publish them, and so never deletes a published
  // one.
  session_->enter("publishing the folder");
  const WrittenShards written(is_first ? std::vector<Output::File>{} : output.files(), entries);
  session_->gather(written, [&](const std::vector<WrittenShards>& all) {
    std::vector<std::size_t> seen(all.size());
    for (const FilePlans::File& file : files.files)
      contents.record[file.name] = all.at(file.writer).second.at(seen[file.writer]++);
    for (const WrittenShards& some : all) output.adopt(some.first);
    return true;
  });
  if (!is_first) output.release();
  session_->broadcast([&] {
    write_index(job_, output, files.shards(), contents.record);
    output.publish();
    return true;
  });
}

/// Collective. Only rank 0 gets the list. If each host has a directory of its own, the folder goes
/// to rank 0's host.
std::vector<int> ModelExport::find_ranks_that_see_the_folder() {
  std::vector<int> ranks(session_->size());
  std::iota(ranks.begin(), ranks.end(), 0);
  if (session_->size() == 1) return ranks;
  Output probe = job_.output(*store_, /*obsolete=*/{}, FileMode{});
  const std::string name = session_->broadcast([&] {
    probe.write(unpublished_name(session_->clock()), "?");
    return probe.files().front().written_as;
  });
  session_->gather(open_if_present(*store_, name) != nullptr ? 1 : 0,
                   [&](const std::vector<int>& sees) {
                     std::erase_if(ranks, [&](int rank) { return rank != 0 && sees[rank] == 0; });
                     return true;
                   });
  return ranks;
}

}  // namespace shardkeep
