#include "properties.h"

#include <gtest/gtest.h>
#include <rapidcheck.h>

#include <cstdlib>
#include <sstream>

namespace shardkeep::test {
namespace {

std::pair<Box, Box> cut(const Box& box, std::size_t axis, std::int64_t at) {
  std::pair halves{box, box};
  halves.first.sizes[axis] = at - box.offsets[axis];
  halves.second.offsets[axis] = at;
  halves.second.sizes[axis] = box.end(axis) - at;
  return halves;
}

}  // namespace

void check_property(int cases, const std::function<std::string()>& property) {
  rc::detail::TestParams params = rc::detail::configuration().testParams;
  if (std::getenv("RC_PARAMS") == nullptr) params.seed = 7919;  // NOLINT(concurrency-mt-unsafe)
  params.maxSuccess = cases;
  const auto result = rc::detail::checkTestable(
      [&] {
        const std::string failure = property();
        if (!failure.empty()) RC_FAIL(failure);
      },
      rc::detail::TestMetadata{}, params);
  std::ostringstream report;
  rc::detail::printResultMessage(result, report);
  EXPECT_TRUE(result.is<rc::detail::SuccessResult>()) << report.str();
}

int pick(int low, int high) {
  return *rc::gen::resize(rc::kNominalSize, rc::gen::inRange(low, high + 1));
}

Dims pick_shape() {
  Dims shape(pick(0, 4));
  for (std::int64_t& size : shape)
    size = pick(0, 30) == 30 ? 0 : pick(1, shape.size() > 2 ? 5 : 24);
  return shape;
}

Box pick_box(const Dims& shape) {
  Box box = Box::whole(shape);
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    const auto size = static_cast<int>(shape[axis]);
    box.offsets[axis] = pick(0, std::max(size - 1, 0));
    box.sizes[axis] =
        size - box.offsets[axis] - pick(0, size - static_cast<int>(box.offsets[axis]));
  }
  return box;
}

std::vector<Box> pick_tiling(const Dims& shape) {
  std::vector<Box> boxes{Box::whole(shape)};
  const bool is_grid = pick(0, 1) == 0;
  for (int cuts = shape.empty() ? 0 : pick(0, 5); cuts > 0; --cuts) {
    const std::size_t axis = pick(0, static_cast<int>(shape.size()) - 1);
    const int at = pick(0, static_cast<int>(shape[axis]));
    for (std::size_t i = boxes.size(); i-- > 0;) {
      if (at < boxes[i].offsets[axis] || at > boxes[i].end(axis)) continue;
      if (!is_grid && pick(0, 1) == 0) continue;
      const auto [low, high] = cut(boxes[i], axis, at);
      boxes[i] = low;
      boxes.push_back(high);
    }
  }
  return boxes;
}

}  // namespace shardkeep::test
