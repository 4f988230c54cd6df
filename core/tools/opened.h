// How the tools read a checkpoint: whole tensors pass through a bounded buffer, in slabs.
#pragma once

#include <functional>
#include <set>
#include <string>
#include <vector>

#include "load/checkpoint.h"
#include "tools/joined_store.h"

namespace shardkeep {

/// A box of a stored tensor that is contiguous in row-major order, in the dtype that it is wanted
/// in. Slabs are cut for the buffer, regardless of the stored pieces.
struct Slab {
  /// The position of its Request.
  std::size_t request = 0;
  int array = 0;
  View view;

  [[nodiscard]] Bytes bytes() const { return {view.data, static_cast<std::size_t>(view.bytes())}; }
};

/// Supplies the elements of slabs in the place of a checkpoint's storage, as an average does.
class SlabSource {
 public:
  virtual ~SlabSource() = default;

  /// Fills slabs that have memory.
  virtual void fill(const std::vector<Slab>& slabs) = 0;
  virtual void finish_checks() = 0;
};

/// A checkpoint of any format, opened for a tool to read on one rank.
class OpenedCheckpoint {
 public:
  /// A whole tensor to read.
  struct Request {
    int array = 0;
    /// The dtype to cast to, or null for the stored one.
    const DType* dtype = nullptr;
  };
  /// Slabs that are in memory together.
  using Batch = std::vector<Slab>;

  /// Finds the checkpoint and reads its manifest. Unless `may_be_partial` is set, it refuses a path
  /// that is one file of a numbered set, such as model-00001-of-00002.safetensors.
  OpenedCheckpoint(const ToolContext& context, Stores host_dirs, bool may_be_partial = false);

  [[nodiscard]] const Manifest& manifest() const { return checkpoint_.manifest(); }
  Checkpoint& checkpoint() { return checkpoint_; }
  JoinedStore& store() { return store_; }

  /// The size of a whole array in its stored dtype.
  [[nodiscard]] std::int64_t bytes_of(int array) const;
  /// For each array, whether it has a piece that is a pickled tensor subclass, and so has no plain
  /// elements.
  std::vector<bool> find_opaque(const std::vector<int>& arrays);
  /// Passes each value or opaque piece to `take`, in order, with its position in `pieces`. The
  /// bytes are what torch.load takes.
  void read_items(const std::vector<PieceId>& pieces,
                  const std::function<void(std::size_t, std::string)>& take);

  /// Cuts whole tensors into slabs, and groups those into batches of at most batch_bytes(). An
  /// element counts as at least `least_element_bytes`. The slabs have no memory yet.
  [[nodiscard]] std::vector<Batch> plan_batches(const std::vector<Request>& requests,
                                                std::int64_t least_element_bytes = 1) const;
  [[nodiscard]] std::int64_t batch_bytes() const;
  /// Gives the slabs places in `buffer`, which must be large enough, and fills them.
  void read(Batch& batch, const Buffer& buffer);
  /// Reads whole tensors with double buffering: `take` gets the slabs in order on another thread,
  /// while the next batch is read.
  void stream(const std::vector<Request>& requests, const std::function<void(const Slab&)>& take);
  /// Must follow the last read(), because some checksums cover more than any one read. Throws on
  /// damage. stream() calls it by itself.
  void finish_checks();

  /// Makes read() and finish_checks() go through `source`, which must outlive their use.
  void read_through(SlabSource& source) { source_ = &source; }
  /// What those two do otherwise. The slabs must have memory.
  void fill_from_storage(const Batch& slabs);
  void finish_checks_of_storage();

  /// If the path is one file of a numbered set, the number of the others. Otherwise 0.
  [[nodiscard]] int files_beside() const;
  /// The arrays that had Inf or NaN after a cast to a narrower range.
  [[nodiscard]] const std::set<int>& overflowed_arrays() const { return overflowed_; }

 private:
  /// Throws if a directory holds other files, but none of this checkpoint. JoinedStore can tell
  /// that only for the native format.
  void require_all_directories_used();

  ToolContext context_;
  JoinedStore store_;
  Checkpoint checkpoint_;
  std::set<int> overflowed_;
  SlabSource* source_ = nullptr;
};

}  // namespace shardkeep
