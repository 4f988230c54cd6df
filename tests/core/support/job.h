// Saves and loads by ranks that are threads, of tensors whose every element is known.
#pragma once

#include <gtest/gtest.h>

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "save/save.h"

namespace shardkeep::test {

/// A tensor of a test, and how it is spread over the ranks.
struct Tensor {
  std::string name;
  std::string dtype;
  Dims shape;
  std::vector<std::vector<Box>> boxes;  // by rank
  bool is_on_device = false;
  /// Lays the shards out with their axes reversed and gaps between their elements.
  bool is_strided = false;
  /// On a device: whether any box of it can be staged by itself, and it is hashed there.
  bool is_sliceable = false;

  /// Whole on every rank.
  static Tensor replicated(std::string name, const Dims& shape, int ranks);
  /// Cut along `axis` into one part for each rank.
  static Tensor sharded(std::string name, const Dims& shape, int ranks, std::size_t axis = 0);
};
using Model = std::vector<Tensor>;

/// One rank's part of a model. An element's bytes depend on its tensor, its place and a version
/// number. As a Stager it stands in for a device, and checks that staging keeps to its contract.
class RankState final : public Stager {
 public:
  RankState(const Model& model, int rank);

  /// Sets every element to its value in `version`, or tells whether each has that value.
  void fill(int version);
  [[nodiscard]] bool holds(int version) const;

  State& state() { return state_; }
  [[nodiscard]] std::int64_t peak_staged_bytes() const { return peak_staged_; }

  void stage(const std::vector<StagedSlice*>& batch, const RingPlace& room) override;
  void release(const std::vector<StagedSlice*>& batch) override;
  std::vector<BlockSums> sum_blocks(const std::vector<int>& arrays) override;
  std::byte* reserve(std::int64_t bytes) override { return snapshot_.emplace(bytes).data(); }
  void extract(const std::vector<Extract>& extracts, std::int64_t spare_bytes) override;
  [[nodiscard]] std::int64_t snapshot_bytes() const { return snapshot_ ? snapshot_->size() : 0; }

 private:
  using Visit = std::function<void(std::byte* element, Bytes expected)>;
  void for_each_element(int version, const Visit& visit) const;

  [[nodiscard]] const View& on_device(const StagedSlice& slice, std::size_t view) const;

  State state_;
  std::vector<std::vector<View>> views_;
  std::vector<std::vector<std::byte>> memory_;
  std::map<const StagedSlice*, std::vector<std::vector<std::byte>>> staged_;
  std::optional<Buffer> snapshot_;
  std::int64_t staged_bytes_ = 0;
  std::int64_t peak_staged_ = 0;
};

/// Each rank's error message, or "" if it has not failed.
struct Outcome : std::vector<std::string> {
  using vector::vector;

  /// The details of each rank's error.
  std::vector<ErrorDetails> details = {};
};
/// The store that each rank sees.
using Stores = std::vector<Store*>;

/// Runs `work` on a thread for each rank, and returns what they throw.
Outcome run_ranks(int ranks, const std::function<void(int rank)>& work);

/// The same, with a session around the work.
Outcome run_call(int ranks, const std::function<void(Session&)>& work);

/// Options that make small pieces and blocks, and several files for each rank.
SaveOptions tiny_cuts();

/// How a save is run. After a snapshot, the state is changed before it is written.
enum class Timing : std::uint8_t { Blocking, Snapshot, Overlapped };

/// Saves a version of the model, with a rank for each of `stores`. Each Store stands for a machine.
Outcome save_model(const Stores& stores, const Model& model, int version,
                   const SaveOptions& options = tiny_cuts(), Timing timing = Timing::Blocking);

/// Collective. Loads the tensors that `target` has, and leaves out any others.
void load_into(Session& session, Store& store, RankState& target,
               std::int64_t memory = limits::kDefaultMemory);

/// Loads the model with a rank for each of `stores`, for a test of how that fails.
Outcome try_load_model(const Stores& stores, const Model& model);

/// Loads the model with a rank for each of `stores`. Returns "version N" if every rank got all of
/// that version, "mixed" if not, or else rank 0's error.
std::string load_model(const Stores& stores, const Model& model,
                       std::int64_t memory = limits::kDefaultMemory);

/// Whether no rank has failed.
testing::AssertionResult succeeded(const Outcome& outcome);
/// Whether there are messages, and each has all the phrases.
testing::AssertionResult all_say(const std::vector<std::string>& messages,
                                 const std::vector<std::string>& phrases);
/// Whether every rank has failed with the code of `expected`, and with its key, rank and path where
/// those are set. Each message must also have all the phrases.
testing::AssertionResult all_fail_with(const Outcome& outcome, const ErrorDetails& expected,
                                       const std::vector<std::string>& phrases = {});
/// What `work` throws, as an Outcome.
Outcome error_of(const std::function<void()>& work);

}  // namespace shardkeep::test
