// Mapped tensors and a model's record, under the sanitizers. test_layout_maps.py compares every
// operation with NumPy.
#include "manifest/mapped_tensor.h"

#include <gtest/gtest.h>

#include <numeric>

#include "base/error.h"
#include "tools/convert/model_record.h"

namespace shardkeep::test {
namespace {

using Elements = std::vector<std::int32_t>;

/// The elements of a tensor that is mapped from one whose elements count up from 1.
Elements elements_of(const MappedTensor& tensor, const Dims& source_shape) {
  const auto view_of = [](Elements& elements, const Dims& shape) {
    return View::packed(Box::whole(shape), dtype_named("int32"),
                        reinterpret_cast<std::byte*>(elements.data()));
  };
  Elements source(Box::whole(source_shape).elements());
  std::iota(source.begin(), source.end(), 1);
  Elements result(Box::whole(tensor.shape).elements(), -1);
  for (const MappedPart& part : tensor.parts) {
    if (part.array == kNone) {
      fill_with_zeros(part.map, view_of(result, tensor.shape));
    } else {
      copy_mapped(part.map, view_of(source, source_shape), view_of(result, tensor.shape));
    }
  }
  return result;
}

/// The odd columns of a 3 x 4 tensor, transposed, interleaved with zeros, and cut into other rows.
MappedTensor shuffled_grid() {
  const MappedTensor grid = MappedTensor::stored(0, {3, 4}, dtype_named("int32"), "grid");
  const MappedTensor columns = grid.slice(1, 1, 2, 2).permute({1, 0});
  const MappedTensor zeros = MappedTensor::filler(MappedPart::Kind::Zeros, {2, 3});
  return interleave({columns, zeros}, 1).reshape({3, -1});
}

TEST(MappedTensor, AChainOfOperationsPlacesEveryElement) {
  EXPECT_EQ(elements_of(shuffled_grid(), {3, 4}), (Elements{2, 0, 6, 0, 10, 0, 4, 0, 8, 0, 12, 0}));
}

TEST(MappedTensor, ADamagedRecordIsRefusedOrStaysWithinItsTensors) {
  const ModelRecord record{.inputs = {{.name = "grid", .shape = {3, 4}}},
                           .outputs = {{"shuffled", shuffled_grid()}}};
  const std::string note = record.to_note();
  EXPECT_EQ(elements_of(ModelRecord::from_note(note).outputs.at(0).second, {3, 4}),
            elements_of(shuffled_grid(), {3, 4}));
  int refused = 0;
  for (std::size_t at = note.find('{'); at < note.size(); ++at) {
    for (const char other : {'0', '1', '2', '9', '-', '['}) {
      std::string damaged = note;
      damaged[at] = other;
      try {
        const ModelRecord read = ModelRecord::from_note(damaged);
        for (const auto& [name, tensor] : read.outputs) elements_of(tensor, read.inputs[0].shape);
      } catch (const Error& error) {
        EXPECT_EQ(error.code(), ErrorCode::Damaged) << damaged;
        ++refused;
      }
    }
  }
  EXPECT_GT(refused, 0);
}

}  // namespace
}  // namespace shardkeep::test
