// DeepSpeed stores parameters flattened, end to end, and cut between ranks wherever the count
// falls.
#pragma once

#include <cstdint>
#include <optional>

#include "formats/torch/torch_file.h"

namespace shardkeep {

/// A stored tensor with one axis and no gaps, which holds parts of several parameters.
struct FlatTensor {
  std::int64_t length = 0;
  Placement placement = {};

  /// Nothing if the object is no such tensor.
  static std::optional<FlatTensor> of(const TorchFile& file, const PickleObject* object);

  [[nodiscard]] const DType& dtype() const { return *placement.elements.dtype; }

  /// Adds the pieces for elements [begin, end), in row-major order, of a tensor of this shape. They
  /// lie here from element `first` on, and must fit. A range that ends within a row is several
  /// boxes.
  void add_range(const Dims& shape, std::int64_t begin, std::int64_t end, std::int64_t first,
                 ManifestBuilder::Placements& pieces) const;
};

/// The elements of a parameter that each rank has in stage 3. Where there are too few, it has
/// padding.
inline std::int64_t zero3_share(const Dims& shape, std::int64_t ranks) {
  return ceil_div(Box::whole(shape).elements(), ranks);
}

/// The pieces of a parameter that is cut as in stage 3. Each rank's share begins at element `first`
/// of its tensor, and must fit.
ManifestBuilder::Placements zero3_pieces(const Dims& shape, const std::vector<FlatTensor>& by_rank,
                                         std::int64_t first);

}  // namespace shardkeep
