#include "model.h"

#include <stdexcept>

namespace shardkeep::simulation {
namespace {

constexpr int kPlacesPerTensor = 100;
constexpr int kPlaces = 1000;

[[noreturn]] void fail_for_device() { throw std::logic_error("the model is not on a device"); }

}  // namespace

Model::Model(Sharding sharding, int rank, int ranks, int frozen_for) {
  state_.nodes.emplace_back();
  const auto add_matrix = [&](const char* name, const Dims& shape, int period) {
    const std::size_t axis = sharding == Sharding::Rows ? 0 : 1;
    Box box = Box::whole(shape);
    box.offsets[axis] = shape[axis] * rank / ranks;
    box.sizes[axis] = (shape[axis] * (rank + 1) / ranks) - box.offsets[axis];
    add(name, shape, std::vector(sharding == Sharding::ColumnsTwice ? 2 : 1, box), period);
  };
  add_matrix("weight", {4, 5}, /*period=*/1);
  if (frozen_for > 0) {
    add_matrix("moment", {4, 5}, /*period=*/1);
    add_matrix("base", {10, 5}, frozen_for);
  }
  add("bias", {1, 5}, {Box::whole({1, 5})});
  state_.fits.assign(state_.nodes.size(), Fit::Exact);
}

void Model::add(const char* name, const Dims& shape, const std::vector<Box>& boxes, int period) {
  const auto number = static_cast<int>(state_.arrays.size());
  LocalArray array{&dtype_named("int32"), shape, {}, 0, "", false};
  for (const Box& box : boxes) {
    Shard& shard = shards_.emplace_back();
    shard.period = period;
    for (std::int64_t i = 0; i < box.elements(); ++i) {
      const std::int64_t row = box.offsets[0] + (i / box.sizes[1]);
      const std::int64_t column = box.offsets[1] + (i % box.sizes[1]);
      shard.places.push_back(
          static_cast<int>((number * kPlacesPerTensor) + (row * shape[1]) + column));
    }
    shard.elements.assign(shard.places.size(), -1);
    array.shards.push_back(
        View::packed(box, *array.dtype, reinterpret_cast<std::byte*>(shard.elements.data())));
  }
  state_.nodes.push_back({0, {Key::Kind::Text, name, ""}, NodeKind::Tensor, "", number, kNone, {}});
  state_.arrays.push_back(std::move(array));
}

void Model::fill(int version) {
  for (auto& [elements, places, period] : shards_) {
    for (std::size_t i = 0; i < places.size(); ++i)
      elements[i] = (version / period * kPlaces) + places[i];
  }
}

std::optional<int> Model::version() const {
  const int version = shards_.back().elements.front() / kPlaces;
  for (const auto& [elements, places, period] : shards_) {
    for (std::size_t i = 0; i < places.size(); ++i) {
      if (elements[i] != (version / period * kPlaces) + places[i]) return std::nullopt;
    }
  }
  return version;
}

void Model::extract(const std::vector<Extract>& extracts, std::int64_t /*spare_bytes*/) {
  if (!extracts.empty()) fail_for_device();
}

void Model::stage(const std::vector<StagedSlice*>& /*batch*/, const RingPlace& /*place*/) {
  fail_for_device();
}

void Model::release(const std::vector<StagedSlice*>& /*batch*/) { fail_for_device(); }

std::vector<BlockSums> Model::sum_blocks(const std::vector<int>& /*arrays*/) { fail_for_device(); }

}  // namespace shardkeep::simulation
