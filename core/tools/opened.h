#pragma once

#include <functional>
#include <string>
#include <vector>

#include "load/checkpoint.h"
#include "tools/joined_store.h"

namespace shardkeep {

/// A row-major run of a stored tensor, in the dtype that it is wanted in.
struct Slab {
  /// The position of its Request.
  std::size_t request = 0;
  int array = 0;
  View view;

  [[nodiscard]] Bytes bytes() const { return {view.data, static_cast<std::size_t>(view.bytes())}; }
};

/// A checkpoint that a tool reads.
class Opened {
 public:
  struct Request {
    int array = 0;
    /// Null for the stored one.
    const DType* dtype = nullptr;
  };
  using Batch = std::vector<Slab>;

  /// One file of a numbered set is refused, unless it `may_be_partial`.
  Opened(const ToolContext& context, Stores parts, bool may_be_partial = false);

  [[nodiscard]] const Manifest& manifest() const { return checkpoint_.manifest(); }
  Checkpoint& checkpoint() { return checkpoint_; }
  JoinedStore& store() { return store_; }

  [[nodiscard]] std::int64_t bytes_of(int array) const;
  /// Whether each has a piece that is a tensor subclass, and so no plain elements.
  std::vector<bool> find_opaque(const std::vector<int>& arrays);
  /// Values and opaque pieces, in order, each as torch.load takes it.
  void read_items(const std::vector<PieceId>& pieces,
                  const std::function<void(std::size_t, std::string)>& take);

  /// Cuts whole tensors into slabs, and those into batches of at most batch_bytes() for elements of
  /// at least `least_element_bytes`. The slabs have no memory yet.
  [[nodiscard]] std::vector<Batch> plan_batches(const std::vector<Request>& requests,
                                                std::int64_t least_element_bytes = 1) const;
  [[nodiscard]] std::int64_t batch_bytes() const;
  /// Gives the slabs places in `buffer`, which has batch_bytes(), and fills them.
  void read(Batch& batch, const Buffer& buffer);
  /// Hands over all slabs in order, on another thread, while the next ones are read.
  void stream(const std::vector<Request>& requests, const std::function<void(const Slab&)>& take);
  /// After the last read: a checksum may cover more than was asked for. stream() calls it.
  void finish_checks() {
    checkpoint_.finish_checks(*context_.session, context_.memory / 2, ChunkChecksums::Effort::All);
  }

  /// How many other files belong to the one that was given.
  [[nodiscard]] int files_beside() const;
  /// Those that have Inf or NaN after a cast to a narrower range.
  [[nodiscard]] const std::set<int>& overflowed_arrays() const { return overflowed_; }

 private:
  void require_all_parts_used();

  ToolContext context_;
  JoinedStore store_;
  Checkpoint checkpoint_;
  std::set<int> overflowed_;
};

}  // namespace shardkeep
