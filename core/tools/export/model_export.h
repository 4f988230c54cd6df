// shardkeep.export(): all ranks write a model's folder together, straight from their shards.
//
// A safetensors file has each tensor in one stretch, and a bucket takes a file only from one
// writer, front to back. So each file has one rank that writes it, and the other ranks send that
// rank their parts, a few MiB at a time. No rank ever holds a whole tensor, and no byte is written
// twice.
//
//   ModelExport()        1. Plan as a save does: compare replicas, and prove that the shards tile
//                           each tensor. Then apply the model's record.      recorded_layout.h
//   take_snapshot()      2. In the background, copy what this rank holds.    save/snapshot.h
//   write_and_publish()  3. Rank 0 checks the destination, and writes the config.
//                        4. Find the ranks that see rank 0's directory, and deal the tensors to
//                           some of them.                                    file_plan.h
//                        5. Exchange the parts, and write the files.         chunk_writer.h
//                        6. Rank 0 gives the files their names, the index last.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "save/save.h"
#include "tools/convert/export_folder.h"

namespace shardkeep {

struct ModelExportOptions {
  std::int64_t memory = limits::kDefaultMemory;
  /// The dtype for floating-point tensors. Null keeps theirs.
  const DType* dtype = nullptr;
  std::optional<std::int64_t> max_shard_bytes = {};
  /// Whether an earlier export may be replaced. Nothing else ever is.
  bool overwrites = false;
  /// The record of this rank's model, as a note.
  std::string record = {};
  /// The folder's other files, by name. Only rank 0's are written.
  std::map<std::string, std::string> files = {};
  ConvertOptionNames names = {};
};

/// One export, from its plan to its index. It is used as a Save is, and borrows what that does.
class ModelExport {
 public:
  /// Step 1. Collective. `state` is a flat mapping with the tensors that the record names.
  ModelExport(Session& session, Store& store, const State& state, Stager* stager,
              const ModelExportOptions& options);
  ModelExport(const ModelExport&) = delete;
  ModelExport& operator=(const ModelExport&) = delete;
  ~ModelExport() = default;

  /// Step 2, as for a Save.
  std::vector<int> take_snapshot(bool overlaps) { return save_.take_snapshot(overlaps); }
  void finish_snapshot() { save_.finish_snapshot(); }

  /// Steps 3 to 6. Collective. When it returns, the folder is whole and durable. When it throws,
  /// nothing there looks like the whole new model.
  void write_and_publish();

 private:
  std::vector<int> find_ranks_that_see_the_folder();

  Session* session_;
  Store* store_;
  Save save_;
  /// The save's plan, with the folder's tensors as further arrays.
  Manifest manifest_;
  ExportPlan plan_;
  Progress progress_;
  ToolContext context_;
  ConvertOptions options_;
  Conversion result_;
  Export job_;
};

}  // namespace shardkeep
