// The layouts of a manifest that is being built, each worked out and stored once.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "save/plan/chunk_grid.h"
#include "save/plan/gathered_state.h"
#include "save/plan/holder_set_table.h"
#include "save/plan/layout.h"

namespace shardkeep {

/// Finds the layout of each array, appends it to Manifest::layouts if it is new, and returns its
/// number. The functions for tensors throw as lay_out_shards() does.
class LayoutTable {
 public:
  /// What a layout depends on, besides who holds which boxes.
  struct Tensor {
    const Dims* shape = nullptr;
    /// A shard with more elements is split, unless it is opaque.
    std::int64_t max_elements = 1;
    const OpaqueBoxes* opaque = nullptr;
    /// Returns the tensor's dotted name, for messages.
    std::function<std::string()> key;
  };

  /// Says that all ranks of a holder set have a tensor's boxes in their box list of this number.
  struct BoxSource {
    int holder_set = 0;
    int box_list = 0;

    auto operator<=>(const BoxSource&) const = default;
  };
  using BoxSources = std::vector<BoxSource>;

  LayoutTable(Manifest& manifest, HolderSetTable& holder_sets, const GatheredState& gathered)
      : manifest_(&manifest), holder_sets_(&holder_sets), gathered_(&gathered) {}

  /// For a pickled value of this size.
  int for_value(std::int64_t bytes, int holder_set);
  /// For a tensor that has one version, made of all that its ranks hold.
  int for_tensor(const Tensor& tensor, const BoxSources& sources);
  /// For one version of a tensor, made of these boxes.
  int for_boxes(const Tensor& tensor, std::vector<HeldBox> held);

  /// Whether several ranks hold some piece of a tensor's layout.
  [[nodiscard]] bool is_replicated(int layout) const { return is_replicated_[layout]; }

 private:
  /// The patterns that each holder set has for a tensor. Tensors that are alike in this have the
  /// same ChunkGrid, whatever their shapes.
  using Sharding = std::vector<int>;

  int lay_out(const Tensor& tensor, const BoxSources& sources);
  [[nodiscard]] std::vector<HeldPatterns> list_held(const BoxSources& sources) const;
  Sharding sharding_of(const BoxSources& sources);
  /// Returns the positions in GatheredState::patterns that the ranks of a holder set have.
  const std::vector<int>& distinct_patterns_of(int holder_set);
  /// Splits the layout's large pieces, and returns its number.
  int add(const Tensor& tensor, Layout layout);
  [[nodiscard]] bool has_piece_with_several_holders(const Layout& layout) const;

  Manifest* manifest_;
  HolderSetTable* holder_sets_;
  const GatheredState* gathered_;

  std::map<Layout, int> numbers_;
  std::vector<bool> is_replicated_;  // by layout
  /// By holder set: each size of a value, with its layout.
  std::vector<std::map<std::int64_t, int>> value_layouts_;
  /// By Tensor::max_elements and the sources. A rank has one shape for each box list.
  std::map<std::pair<std::int64_t, BoxSources>, int> tensor_layouts_;
  std::map<Sharding, std::optional<ChunkGrid>> grids_;
  std::unordered_map<int, std::vector<int>> distinct_patterns_;
};

}  // namespace shardkeep
