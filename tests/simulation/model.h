// A tiny model whose every element tells which save it came from, and where it belongs.
#pragma once

#include <deque>
#include <optional>
#include <vector>

#include "base/bytes.h"
#include "state/staging.h"

namespace shardkeep::simulation {

/// How the ranks of a job hold the model's matrices. All hold its one vector whole.
enum class Sharding : std::uint8_t {
  Rows,
  Columns,
  /// Each rank has its columns twice, as on a host with two devices along a replicated axis.
  ColumnsTwice,
};

/// One rank's part. It lies in host memory, and so needs a Stager only for a snapshot.
class Model final : public Stager {
 public:
  /// With `frozen_for`, it also has a moment, and a large matrix that changes only once in so many
  /// versions.
  Model(Sharding sharding, int rank, int ranks, int frozen_for);

  [[nodiscard]] const State& state() const { return state_; }

  /// Versions start at 1.
  void fill(int version);
  /// The version that the model holds. Nothing unless every element is right for that one.
  [[nodiscard]] std::optional<int> version() const;

  std::byte* reserve(std::int64_t bytes) override { return snapshot_.emplace(bytes).data(); }
  void extract(const std::vector<Extract>& extracts, std::int64_t spare_bytes) override;
  void stage(const std::vector<StagedSlice*>& batch, const RingPlace& room) override;
  void release(const std::vector<StagedSlice*>& batch) override;
  std::vector<BlockSums> sum_blocks(const std::vector<int>& arrays) override;

 private:
  struct Shard {
    std::vector<std::int32_t> elements;
    /// For each, a number that no other element of the model has.
    std::vector<std::int32_t> places;
    /// For how many versions in a row it stays the same.
    int period = 1;
  };

  void add(const char* name, const Dims& shape, const std::vector<Box>& boxes, int period = 1);

  State state_;
  std::deque<Shard> shards_;
  std::optional<Buffer> snapshot_;
};

}  // namespace shardkeep::simulation
